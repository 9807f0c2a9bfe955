"""The reward of R3 (arXiv:2402.05808): a little for any number, and 1 for the right one."""

import dataclasses
from fractions import Fraction

from rl4reason.data.example import Example
from rl4reason.data.values import stated_answer
from rl4reason.rewards.extraction import AnswerFormat, after_thought
from rl4reason.rewards.golds import is_missing
from rl4reason.rewards.numbers import as_number
from rl4reason.rollouts.responses import Response
from rl4reason.runtime.settings import Probability

_NEAR = Fraction(1, 100)


@dataclasses.dataclass(slots=True)
class PartialCredit:
  """Rewards the number after the last marker: 1 if it is right, and a little if it is wrong."""

  answer_format: AnswerFormat = "####"
  wrong_number: Probability = 0.2

  def __call__(self, example: Example, response: Response) -> dict[str, float]:
    _, marker, rest = after_thought(response.text).rpartition(self.answer_format)
    is_whole = response.finish != "length" or rest.endswith("\n")
    return credit(as_number(rest) if marker and is_whole else None, example, self.wrong_number)

  def can_grade(self, example: Example) -> bool:
    return as_number(example.answer) is not None

  def gold_response(self, example: Example) -> str | None:
    """Returns a response that gives the example's answer, or None if it has none."""
    return None if is_missing(example.answer) else f"{self.answer_format} {example.answer}"

  def reference_response(self, example: Example) -> str | None:
    """Returns a response that ends as the example's solution does, if that states an answer."""
    return self.gold_response(Example("", stated_answer(example.solution or "") or ""))


def credit(value: Fraction | None, example: Example, wrong_number: float) -> dict[str, float]:
  """Scores 1 within 0.01 of the answer, `wrong_number` for another number, and 0 for no number."""
  gold = as_number(example.answer)
  right = value is not None and gold is not None and abs(value - gold) <= _NEAR
  return {"correct": float(right), "number": wrong_number * (value is not None and not right)}
