import json
import random
import re
from pathlib import Path

import pytest

from rl4reason import CorrectAnswer, Example, Response, UserError, load_examples
from rl4reason.rewards.answers import answer_key, compare
from rl4reason.rewards.extraction import extract_answer
from tests import shared

LINES = (Path(__file__).parent / "pairs.txt").read_text(encoding="utf-8").splitlines()
PAIRS = [re.split(" (==|!=) ", line) for line in LINES if not line.startswith("#")]


def grade(text, gold, *args, **fields):
  return CorrectAnswer(*args)(Example("?", gold, **fields), Response(text))


def test_answers_are_equal_when_they_denote_the_same_object():
  statuses = [compare(answer, gold).status for answer, _, gold in PAIRS]
  expected = ["right" if sign == "==" else "wrong" for _, sign, _ in PAIRS]
  assert [(pair, s) for pair, s, e in zip(PAIRS, statuses, expected, strict=True) if s != e] == []


@pytest.mark.parametrize(
  ("text", "form", "answer"),
  [
    (r"\boxed{1} no, \boxed {\frac{1}{2}}.", "boxed", r"\frac{1}{2}"),
    (r"\fbox{\left\{1\right.}", "boxed", r"\left\{1\right."),
    (r"$\boxed 12$, in \boxed form", "boxed", "12"),
    (r"\boxed{1} \boxed{2", "boxed", None),
    (r"\boxed{1} \boxed{ }", "boxed", None),
    ("#### 4\n####\n5 apples\nThanks", "####", "5 apples"),
    ("5 ####", "####", None),
    ("5", "A:", None),
    ("**Answer:** 7", "Answer:", "7"),
    ("<answer>1</answer><answer>\n2\n</answer>3", "<answer>", "2"),
    ("<answer>1</answer><answer>2", "<answer>", None),
    ("3, then -$1,200.50.", "last-number", "-1200.50"),
  ],
)
def test_the_final_answer_is_extracted(text, form, answer):
  assert extract_answer(text, form) == answer


def test_a_mistyped_format_is_not_taken_for_a_marker():
  with pytest.raises(UserError, match="Did you mean boxed or last-number"):
    grade("5", "5", "last_number")


@pytest.mark.parametrize(
  ("answer", "right"),
  [
    ("B", 1),
    ("(b)", 1),
    ("B) 0.5", 1),
    (r"\frac12", 1),
    ("A", 0),
    ("A) 0.5", 0),
    ("A or B", 0),
    ("3", 0),
  ],
)
def test_an_option_is_chosen_by_label_or_by_value(answer, right):
  assert grade(rf"\boxed{{{answer}}}", "B", options={"A": "3", "B": "0.5"}) == right


def test_a_label_is_not_taken_for_another_options_text():
  assert grade(r"\boxed{1}", "2", options={"1": "5", "2": "1"}) == 0


def test_any_alternative_will_do():
  assert [grade(rf"\boxed{{{x}}}", "1", alternatives=("2",)) for x in "123"] == [1, 1, 0]


@pytest.mark.parametrize(
  ("answer", "gold", "right"),
  [
    ("101", "100", 1),
    ("101.1", "100", 0),
    ("3.14", r"\pi", 1),
    ("1e-9", "0", 0),
    ("(1.005, 2)", "(1, 2)", 1),
    ("5e-19", "5e-17", 0),
  ],
)
def test_a_tolerance_is_a_share_of_the_gold(answer, gold, right):
  assert grade(rf"\boxed{{{answer}}}", gold, "boxed", 0.01) == right


def test_a_gold_that_no_response_could_match_is_ungradable():
  cases = [
    ("", "boxed"),
    ("{1", "boxed"),
    (r"\text{}", "boxed"),
    ("x", "last-number"),
    ("1\n2", "####"),
  ]
  assert not any(CorrectAnswer(form).can_grade(Example("?", gold)) for gold, form in cases)


def test_votes_ignore_notation():
  assert answer_key("0.5") == answer_key(r"\dfrac{2}{4}") != answer_key("5")
  assert answer_key(r"\left(1, x\right)") == answer_key("(1,x)")


def test_no_character_breaks_the_steps_that_run_outside_a_worker():
  keys = {answer_key(f"1{chr(code)}2") for code in range(0x3000)}
  assert answer_key("3") in keys and answer_key("0.5") in keys


def test_deep_and_long_answers_are_settled():
  assert compare("(" * 2000 + "1" + "+1)" * 2000, "2001").status == "right"
  assert compare("{" * 500 + "x" + "}" * 500, "x").status == "right"
  assert compare(r"\sqrt{" * 500 + "2" + "}" * 500, "1").status == "wrong"
  assert compare("9" * 5000, "10^{5000}-1").status == "right"
  assert grade("\\boxed{" * 10**5, "1").status == "no_answer"
  assert grade("\\boxed{" + "1," * 10**6 + "}", "1").status == "wrong"


def test_spliced_answers_never_crash_the_verifier():
  from benchmarks.faults.fuzz import spliced

  rng = random.Random(0)
  texts = [text for answer, _, gold in PAIRS for text in (answer, gold)]
  cases = [(spliced(rng, texts), rng.choice(texts)) for _ in range(1000)]
  assert [case for case in cases if compare(*case).status == "error"] == []


@shared.needed
def test_the_stress_cases():
  cases = shared.rows("verifier/cases.jsonl")
  assert [
    case for case in cases if grade(case["response"], case["answer"]) != case["correct"]
  ] == []


@shared.needed
def test_math500_solutions_match_their_own_answer_and_no_other():
  examples = load_examples(shared.DATA / "math/math500")
  assert sum(grade(e.solution, e.answer) for e in examples) == 500
  pairs = zip(examples, examples[1:] + examples[:1], strict=True)
  passed = [(a.answer, b.answer) for a, b in pairs if grade(a.solution, b.answer)]
  assert [(a, b) for a, b in passed if a != b] == [("5", "x=5")]


@shared.needed
def test_published_gsm8k_labels():
  agreed = 0
  for row in shared.rows("solutions/gsm8k_example_model_solutions.jsonl"):
    gold = extract_answer(row["ground_truth"], "A:")
    attempts = [value for value in row.values() if isinstance(value, dict)]
    agreed += sum(grade(x["solution"], gold, "A:") == x["is_correct"] for x in attempts)
  assert agreed == 5276


@pytest.mark.parametrize(
  "path",
  [x for x in sorted(Path(__file__).parent.glob("cases/*.jsonl")) if "code_" not in x.name],
  ids=lambda path: path.stem,
)
def test_model_labelled_cases(run, path):
  form = "Answer:" if "marker" in path.name else "boxed"
  _, out, _ = run("grade", f"--input={path}", f"--answer-format={form}")
  due = [json.loads(line)["due"] for line in path.read_text().splitlines()]
  assert [json.loads(line)["correct"] for line in out.splitlines()] == due


@pytest.mark.parametrize(
  ("question", "gold", "right", "wrong"),
  [
    (r"Which? $\textbf{(A)}\ 3 \qquad \textbf{(B)}\ 5$", "5", ["B", "(B) 5", "5"], ["A", "(A) 5"]),
    ("Which?\na) cat\nb) dog\nAnswer with a letter.", "dog", ["b", "B", "dog"], ["a", "cat"]),
    ("Which side?\nA. AB\nB. BC\nC. CA", "BC", ["B", "BC"], ["C", "B, C"]),
    ("Sort them.\nA. 3\nB. 1\nC. 2", "BCA", ["B, C, A"], ["ABC"]),
    ("Which? (A) 1 (B) 2 (C) 3", "AC", ["C and A", "AC"], ["A", "ABC"]),
  ],
)
def test_options_that_the_question_lists_itself(question, gold, right, wrong):
  example = Example(question, gold)
  earning = [x for x in right + wrong if CorrectAnswer()(example, Response(rf"\boxed{{{x}}}"))]
  assert earning == right


@pytest.mark.parametrize("block", ["$$\n18\n$$", "\\[ x =\n18 \\]", "```\n18\n```", "\\(\n18\\)"])
def test_a_display_after_a_marker_is_the_answer(block):
  assert grade(f"Answer:\n{block}\nSo 19 is wrong.", "18", "Answer:") == 1
