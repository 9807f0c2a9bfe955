import re

import pytest

from rl4reason import Example, ExpressionAnswer, Response, load_examples

SPLITS = {split: load_examples(f"expressions:{split}") for split in ("train", "dev", "test")}


def test_no_template_and_no_distraction_is_in_two_splits():
  templates = [{x.extra["template"] for x in examples} for examples in SPLITS.values()]
  assert sum(map(len, templates)) == len(set().union(*templates)) == 120
  assert sum(any("degrees outside" in x.question for x in xs) for xs in SPLITS.values()) == 1


@pytest.mark.parametrize("split", SPLITS)
def test_every_solution_is_right_and_half_of_the_problems_have_a_spare_number(split):
  spare = []
  for x in SPLITS[split]:
    assert ExpressionAnswer()(x, Response(x.solution)) == {"correct": 1, "numbers": 0.5}
    given, used = (set(re.findall(r"\d+", text)) for text in (x.question, x.solution))
    assert used <= given and x.answer not in given
    spare.append(len(given - used))
  assert set(spare) == {0, 1} and 0.4 < sum(spare) / len(spare) < 0.6


@pytest.mark.parametrize(
  ("text", "finish", "correct", "numbers"),
  [
    (" 6 x 7 = 41", "stop", 1, 0.5),
    ("7 + 6\n", "stop", 0, 0.5),
    ("6 * 7 + 9", "stop", 0, 1 / 3),
    ("42\n", "stop", 1, 0),
    ("6 * 7", "length", 0, 0),
    ("__import__('os')", "stop", 0, 0),
  ],
)
def test_an_expression_is_calculated(text, finish, correct, numbers):
  terms = ExpressionAnswer()(Example("?", "42", "6 * 7"), Response(text, finish=finish))
  assert terms == pytest.approx({"correct": correct, "numbers": numbers})
