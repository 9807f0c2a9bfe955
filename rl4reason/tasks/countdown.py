"""Countdown: reach a target with + - * /, using each given number once."""

import dataclasses
import hashlib
import json
import random
import re
from fractions import Fraction

from rl4reason.data.example import Example
from rl4reason.data.fields import look_up
from rl4reason.rewards.extraction import extract_answer
from rl4reason.rewards.numbers import as_number, calculate, exact
from rl4reason.rollouts.responses import Response
from rl4reason.runtime.settings import NonNegative

_QUESTION = (
  "Use each of the numbers {} once, with + - * / and brackets, to make {}. Think between <think> "
  "and </think>, then write only the expression between <answer> and </answer>."
)
_SIZES = {"train": 4096, "test": 256}
_TOLERANCE = Fraction(1, 10**5)  # Published files hold rounded targets.
_TAGS = ["<think>", "</think>", "<answer>", "</answer>"]


@dataclasses.dataclass(slots=True)
class Countdown:
  """The reward of "Evolution Strategies at Scale" (arXiv:2509.24372).

  An example's answer is the target, and its `numbers` (or `nums`) field lists the numbers.
  """

  format_weight: NonNegative = 0.1

  def __call__(self, example: Example, response: Response) -> dict[str, float]:
    expression = extract_answer(response.text, "<answer>") or ""
    used = sorted(map(exact, re.findall("[0-9]+", expression[:1000])))
    value = None if "." in expression or expression[1000:] else calculate(expression)
    target = as_number(example.answer)
    right = value is not None and target is not None and abs(value - target) < _TOLERANCE
    # The published prompts end in the opening tag.
    opened = example.question.endswith("<think>") or not response.text.startswith("<think>")
    form = _format_score("<think>" * opened + response.text)
    return {"correct": right and used == _numbers(example), "format": self.format_weight * form}

  def can_grade(self, example: Example) -> bool:
    return bool(_numbers(example)) and as_number(example.answer) is not None

  def reference_response(self, example: Example) -> str | None:
    """Returns the example's solution, if that states an expression."""
    return example.solution if extract_answer(example.solution or "", "<answer>") else None


def countdown(split: str) -> list[Example]:
  """Problems of 3 or 4 numbers up to 99. A set of numbers occurs in one split only."""
  rng, examples = random.Random(split), list[Example]()
  while len(examples) < _SIZES[split]:
    numbers = [rng.randint(1, 99) for _ in range(rng.randint(3, 4))]
    expression = str(numbers[0])
    for index, number in enumerate(numbers[1:]):
      sign = rng.choice("++--*/")
      expression = f"({expression})" if index and sign in "*/" else expression
      expression += f" {sign} {number}"
    target = calculate(expression)
    held_out = hashlib.sha256(str(sorted(numbers)).encode()).digest()[0] % 8 == 0
    if target and target.denominator == 1 and 0 < target < 1000 and held_out == (split == "test"):
      rng.shuffle(numbers)
      examples.append(
        Example(
          _QUESTION.format(", ".join(map(str, numbers)), target),
          str(target),
          f"<think>{expression} = {target}</think>\n<answer>{expression}</answer>",
          extra={"numbers": numbers},
          origin=f"countdown:{split}, problem {len(examples) + 1}",
        )
      )
  return examples


def _numbers(example: Example) -> list[Fraction]:
  names = ("numbers", "nums", "reward_model.ground_truth.numbers")
  listed = next(filter(None, (look_up(example.extra, name) for name in names)), None)
  return sorted(map(exact, re.findall(r"[0-9]+(?:\.[0-9]+)?", json.dumps(listed))))


def _format_score(text: str) -> float:
  """Returns 1 for the exact format, or else 0.1 for a think block plus 0.5 for an answer block."""
  pieces = re.split("(</?(?:think|answer)>)", text)
  if pieces[1::2] == _TAGS and pieces[::4] == ["", "\n", ""]:
    return 1.0
  has = {tag: f"</{tag}>" in text.partition(f"<{tag}>")[2] for tag in ("think", "answer")}
  return 0.1 * has["think"] + 0.5 * has["answer"]
