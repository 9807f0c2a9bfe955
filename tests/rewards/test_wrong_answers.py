"""No wrong or unfinished answer earns a reward. responses.jsonl is model-written and -labelled."""

import json
import random
from pathlib import Path

import pytest

from rl4reason import CorrectAnswer, Example, PartialCredit, Response, load_examples

ROWS = (Path(__file__).parent / "responses.jsonl").read_text(encoding="utf-8").splitlines()


def grade(text, gold, form="boxed", finish=None):
  return CorrectAnswer(form)(Example("?", gold), Response(text, finish=finish))


def test_the_labelled_responses():
  def is_right(row):
    form = row.get("answer_format", "boxed")
    return grade(row["response"], row["answer"], form, row.get("finish")) == row["correct"]

  assert [row for row in map(json.loads, ROWS) if not is_right(row)] == []


def near_miss(rng, value):
  """An expression that is very close to the whole number `value`, and is not equal to it."""
  base, power = rng.choice(["2", "3", "10", "e", r"\pi"]), rng.choice([20, 90, 400, 900])
  large, square = f"{base}^{{{power}}}", f"{base}^{{{2 * power}}}"
  return rng.choice(
    [
      rf"{large}\sqrt{{{square}+{2 * value}}}-{square}",
      rf"\sqrt{{{square}+1}}-{large}+{value}",
      rf"{value}\cos(\frac{{1}}{{{large}}})",
      rf"{large}\ln(1+\frac{{{value}}}{{{large}}})",
      rf"{large}\sin(\frac{{{value}}}{{{large}}})",
      rf"\sqrt{{{value * value}+\frac{{1}}{{{large}}}}}",
      rf"{value}\tanh({power})",
    ]
  )


def test_no_response_passes_against_many_golds():
  rng = random.Random(0)
  others = ["0", "-3", r"\frac{2}{7}", r"3\sqrt{5}", r"\pi", "x+1", "2+i"]
  forms = ["{}", "({}, 1)", "x={}", "{}:1", r"[{}, 200)"]
  for _ in range(40):
    value, form = rng.randint(1, 99), rng.choice(forms)
    answer = form.format(near_miss(rng, value))
    golds = [form.format(x) for x in (value, *others)]
    assert [x for x in golds if grade(rf"\boxed{{{answer}}}", x)] == [], answer


def test_a_tolerance_does_not_let_cancellation_through():
  response = Response(r"\boxed{10^{300}\sqrt{10^{600}+2}-10^{600}}")
  assert [CorrectAnswer(tolerance=0.01)(Example("?", x), response) for x in "17"] == [1, 0]


@pytest.mark.parametrize(
  "gold", ["n/a", "N/A", "#N/A", "#NAME?", "#DIV/0!", "nan", "-", "2-Jan", "1.23457E+14", "['']"]
)
def test_a_placeholder_is_no_gold(gold):
  assert not CorrectAnswer().can_grade(Example("?", gold))
  assert not grade(rf"\boxed{{{gold}}}", gold)


@pytest.mark.parametrize("form", ["boxed", "last-number"])
@pytest.mark.parametrize("gold", ["9 (apples)", "9 ($)", "['9']", '["9"]', "['9 (kg)']"])
def test_a_decorated_gold_takes_its_value_and_no_other(gold, form):
  assert CorrectAnswer(form).can_grade(Example("?", gold))
  assert [grade(rf"\boxed{{{x}}}", gold, form) for x in (9, 8)] == [1, 0]


@pytest.mark.parametrize(
  ("text", "form", "finish", "right"),
  [
    (r"<think>Maybe \boxed{27}", "boxed", "length", 0),
    (r"<think>Maybe \boxed{27}", "boxed", "stop_token", 0),
    (r"<think>Maybe \boxed{27}</think>", "boxed", "stop_token", 0),
    (r"<think>Hm.</think>\boxed{27}<think>No", "boxed", "length", 0),
    (r"<think>\boxed{5}</think>\boxed{27}", "boxed", "stop_token", 1),
    (r"So \boxed{27}. I hope th", "boxed", "length", 1),
    ("<think><answer>27</answer>", "<answer>", "length", 0),
    ("<think>9 * 3 = 27.", "last-number", "stop_token", 0),
    ("9 * 3 = 27", "last-number", "length", 0),
    ("9 * 3 = 27. Then we", "last-number", "length", 0),
    ("9 * 3 = 27", "last-number", "stop_token", 1),
    ("She has 27 apples.", "last-number", "length", 1),
    ("The answer is 27.\nI hope th", "last-number", "length", 1),
    ("27", "last-number", "length", 1),
    ("#### 27", "####", "length", 0),
    ("#### 27\nNext", "####", "length", 1),
    (r"<answer>\boxed{27} or 28</answer>", "<answer>", None, 0),
  ],
)
def test_unfinished_work_earns_nothing(text, form, finish, right):
  assert grade(text, "27", form, finish) == right
  if form == "####" and not right:
    assert not any(PartialCredit()(Example("?", "27"), Response(text, finish=finish)).values())


@pytest.mark.parametrize(
  ("text", "whole", "part"),
  [
    (r"It is 38\,600.", "38600", "600"),
    ("It is 38 600.", "38600", "600"),
    (r"It is $\frac{3}{4}$.", "0.75", "4"),
    ("It is 3/4.", "0.75", "4"),
    ("It is 2^{10}.", "1024", "10"),
    (r"It is 3 \times 10^5.", "300000", "5"),
    (r"It is \sqrt{16}.", "4", "16"),
    ("It is 5 million.", "5000000", "5"),
    ("It is 12 cm^2.", "12", "2"),
    (r"It is -\$3.", "-3", "3"),
  ],
)
def test_the_last_number_is_taken_whole(text, whole, part):
  assert [grade(text, gold, "last-number") for gold in (whole, part)] == [1, 0]


@pytest.mark.parametrize(
  "latex",
  [r"\frac{1}{2} \times 1", r"\boxed{\theta}", r"\text{cm}\right)"],
)
def test_latex_with_single_backslashes_in_json_is_restored(tmp_path, latex):
  (tmp_path / "a.jsonl").write_text(f'{{"question": "{latex}", "answer": "\\frac{{1}}{{2}}"}}')
  (example,) = load_examples(tmp_path / "a.jsonl")
  assert (example.question, example.answer) == (latex, r"\frac{1}{2}")


def test_real_tabs_and_line_breaks_stay(tmp_path):
  question = "Pay $5\nunless\tto go.\neq1 = x\n\ttext = 1\r\nright $6"
  (tmp_path / "a.jsonl").write_text(json.dumps({"question": question, "answer": "1"}))
  assert load_examples(tmp_path / "a.jsonl")[0].question == question
