import itertools
import operator
import re

import pytest

from rl4reason.tasks import BUILT_IN

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
SPLITS = ["train", "dev", "test"]


def calculation(example):
  a, op, b, result = re.search(r"(\d+) ([-+*/]) (\d+) = (\d+)", example.solution).groups()
  return int(a), op, int(b), int(result)


@pytest.mark.parametrize("split", SPLITS)
def test_solutions_are_right_and_questions_do_not_give_the_answer_away(split):
  examples = BUILT_IN[f"word_problems:{split}"]()
  assert len({example.question for example in examples}) == len(examples) >= 256
  assert len({example.extra["template"] for example in examples[:128]}) == 26
  for example in examples:
    a, op, b, result = calculation(example)
    assert OPERATORS[op](a, b) == result == int(example.answer) and result not in (a, b)
    assert sorted(map(int, re.findall(r"\d+", example.question))) == sorted([a, b])


def test_no_calculation_is_in_two_splits():
  def facts(split):
    found = map(calculation, BUILT_IN[f"word_problems:{split}"]())
    return {(op in "+-", *sorted([a, b, result])) for a, op, b, result in found}

  for first, second in itertools.combinations(map(facts, SPLITS), 2):
    assert not first & second


def test_a_storys_sum_has_each_of_its_amounts():
  for example in BUILT_IN["story_sums:dev"]():
    amounts = re.findall(r"\d+", example.question)
    assert example.solution.split(" + ") == amounts and len(amounts) == 8
    assert int(example.answer) == sum(map(int, amounts))


@pytest.mark.parametrize("task", ["story_sums", "products"])
def test_no_question_is_in_two_splits(task):
  questions = [x.question for split in SPLITS for x in BUILT_IN[f"{task}:{split}"]()]
  assert len(set(questions)) == len(questions) > 4096
