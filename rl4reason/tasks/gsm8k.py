"""Other tasks made of GSM8K's problems: in base 7, two at a time, and solved by programs."""

import dataclasses
import re
from collections.abc import Callable, Iterator

import numpy as np

from rl4reason.data.example import Example
from rl4reason.data.values import MARKER
from rl4reason.rewards.numbers import as_number, calculate
from rl4reason.rollouts.responses import Response
from rl4reason.runtime.settings import Probability

_DECIMAL = re.compile(r"\.[0-9]")
_INTEGER = re.compile(r"[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]{1,1000}")
_CALCULATION = re.compile(r"<<([^=<>]+)=[^<>]*>>")
_NUMERAL = re.compile(r"[0-9]*\.?[0-9]+")
_AND = " and "


def base7(examples: Iterator[Example]) -> Iterator[Example]:
  """Rewrites every integer in base 7 (AdaBack, arXiv:2506.18110), and drops decimal problems."""

  def rewrite(text: str) -> str:
    return _INTEGER.sub(lambda match: np.base_repr(int(match[0].replace(",", "")), 7), text)

  for example in examples:
    question, answer, solution = example.question, example.answer, example.solution
    if not _DECIMAL.search(f"{question} {answer} {solution}"):
      texts = rewrite(question), rewrite(answer), solution and rewrite(solution)
      yield Example(*texts, origin=f"{example.origin}, in base 7")


def joined(examples: Iterator[Example]) -> Iterator[Example]:
  """Joins consecutive problems in pairs with the answer "a and b", as in AdaBack's Tensor-2.

  The trace works through both before it states either answer, so a hint can reach the second.
  """
  for pair in zip(examples, examples, strict=False):
    question = "\n\n".join(f"Problem {n}: {x.question}" for n, x in enumerate(pair, 1))
    workings = [(x.solution or "").partition(MARKER)[0].strip() for x in pair]
    trace = "\n".join([*workings, *(f"{MARKER} {x.answer}" for x in pair)])
    answer, origin = _AND.join(x.answer for x in pair), _AND.join(x.origin for x in pair)
    yield Example(question, answer, trace if all(workings) else None, origin=origin)


@dataclasses.dataclass(slots=True)
class JoinedAnswers:
  """Rewards 1 if the last two markers give both answers in order, and a little for others."""

  wrong_answers: Probability = 0.1

  def __call__(self, example: Example, response: Response) -> dict[str, float]:
    golds = list(map(as_number, example.answer.split(_AND)))
    given = [part.strip().partition("\n")[0] for part in response.text.split(MARKER)[1:]]
    right = list(map(as_number, given[-len(golds) :])) == golds
    return {
      "correct": right,
      "format": self.wrong_answers * (len(given) >= len(golds) and not right),
    }

  def can_grade(self, example: Example) -> bool:
    return all(as_number(answer) is not None for answer in example.answer.split(_AND))

  def gold_response(self, example: Example) -> str:
    """Returns a response that gives the example's answers."""
    return "\n".join(f"{MARKER} {answer}" for answer in example.answer.split(_AND))

  def reference_response(self, example: Example) -> str | None:
    """Returns the example's solution, if that states its answers."""
    return example.solution if MARKER in (example.solution or "") else None


def programs(examples: Iterator[Example]) -> Iterator[Example]:
  """Rewrites each solution's calculator annotations as a Python function.

  A problem whose last calculation does not give its answer is kept, but without a trace.
  """
  for example in examples:
    yield dataclasses.replace(example, solution=_program(example))


def _program(example: Example) -> str | None:
  names: dict[object, str] = {}  # Of the results so far, by value.
  lines, value = list[str](), None
  for expression in _CALCULATION.findall(example.solution or ""):
    if (value := calculate(expression)) is None or re.search(r"(?<![0-9.])0[0-9]", expression):
      return None
    code = _NUMERAL.sub(lambda match: names.get(as_number(match[0]), match[0]), expression)
    names[value] = f"step{len(lines) + 1}"
    lines.append(f"{names[value]} = {code}")
  if value is None or value != as_number(example.answer):
    return None
  return "\n    ".join(["def solution():", *lines, f"return {names[value]}"])


REWRITES: dict[str, Callable[[Iterator[Example]], Iterator[Example]]] = {
  "base7": base7,
  "joined": joined,
  "programs": programs,
}
