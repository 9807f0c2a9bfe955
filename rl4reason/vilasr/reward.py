"""VILASR's reward: a score for the answer, which also gates a point for the form."""

import dataclasses
from fractions import Fraction
from typing import Literal

from rl4reason.data.example import Example
from rl4reason.rewards.numbers import as_number, numbers_in
from rl4reason.rollouts.responses import Response
from rl4reason.vilasr.turns import answer_in, is_reflective, is_well_formed


@dataclasses.dataclass(slots=True)
class DrawingReward:
  """Rewards a right answer, and then its format too. A rollout with no answer gets nothing."""

  rules: Literal["training", "evaluation"] = "training"
  reflective_only: bool = False  # For rejection sampling: right, well formed and reflective, or 0.
  # For a model that does not draw: a response's last word is its answer, and it has no format.
  last_word: bool = False

  def __call__(self, example: Example, response: Response) -> dict[str, float]:
    turns, read_answer = _turns(response), _last_word if self.last_word else answer_in
    answer = read_answer(turns[-1]) if response.finish != "length" else None
    correct = 0.0 if answer is None else self._score(answer, example)
    form = correct > 0 and all(map(is_well_formed, turns))
    if self.reflective_only:
      return {"correct": float(correct == 1 and form and is_reflective(turns))}
    return {"correct": correct} if self.last_word else {"correct": correct, "format": float(form)}

  def measure(self, example: Example, response: Response) -> dict[str, float]:
    if self.last_word:
      return {}
    turns = _turns(response)
    answered = answer_in(turns[-1]) is not None
    return {"reflective": is_reflective(turns), "answered": answered, "turns": len(turns)}

  def gold_response(self, example: Example) -> str | None:
    """Returns a response that gives the example's answer, or None if it has none."""
    written = example.answer if self.last_word else f"<answer>{example.answer}</answer>"
    return written if example.answer and not self.reflective_only else None

  def _score(self, answer: str, example: Example) -> float:
    kind = example.extra.get("problem_type") or example.extra.get("question_type")
    is_choice = bool(example.options) or kind == "multiple choice"
    gold = None if is_choice else as_number(example.answer)
    if self.rules == "training":
      if gold is None:
        return float(answer == example.answer)
      return relative_accuracy(next(iter(numbers_in(answer)), None), gold)
    if gold is None:
      return float((answer[:1] if is_choice else answer).casefold() == example.answer.casefold())
    if kind == "numerical":
      return float((guess := as_number(answer)) is not None and round(guess, 2) == round(gold, 2))
    return relative_accuracy(as_number(answer), gold, inclusive=True)


def relative_accuracy(guess: Fraction | None, gold: Fraction, *, inclusive: bool = False) -> float:
  """Returns the share of the tolerances 5%, 10%, ..., 50% that the guess is within."""
  if guess is None:
    return 0.0
  error, bounds = 20 * abs(guess - gold), [k * abs(gold) for k in range(1, 11)]
  return sum(error < x or (error == x and (inclusive or not x)) for x in bounds) / 10


def _last_word(text: str) -> str | None:
  words = text.split()
  return words[-1].strip("().,") if words else None


def _turns(response: Response) -> list[str]:
  return [turn.text for turn in response.turns] or [response.text]
