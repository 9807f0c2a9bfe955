"""Samples until the answer is settled, then redraws the best solution from its suspect step."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence

from rl4reason.consistency.agreement import Classes
from rl4reason.consistency.analysis import Analysis, Consistency
from rl4reason.data.example import Example
from rl4reason.rollouts.responses import Response
from rl4reason.runtime import settings
from rl4reason.sampling.generator import Generator

_LEAD = 3
_CERTAIN, _WINDOW = 0.95, 5

_GO_ON = "\n\nGo on from this start of a solution, without repeating it:\n\n"
_QUESTIONS_AT_ONCE = 32


def lead(kinds: Classes, most: int) -> bool:
  """Stops when the leader is three votes ahead, or the draws that are left cannot catch it."""
  a, b = _top_two(kinds)
  return a - b >= min(_LEAD, most - len(kinds) + 1)


def beta(kinds: Classes, most: int) -> bool:
  """Stops when the leader is likely to stay ahead (Adaptive-Consistency, arXiv:2305.11860)."""
  return chance_of_leading(*_top_two(kinds)) >= _CERTAIN


def window(kinds: Classes, most: int) -> bool:
  """Stops when the last whole window of five is unanimous (ESC, arXiv:2401.10480)."""
  last = set(kinds[-_WINDOW:])
  return len(kinds) % _WINDOW == 0 and len(last) == 1 and None not in last


RULES: dict[str, Callable[[Classes, int], bool]] = {
  "lead": lead,
  "beta": beta,
  "window": window,
  "never": lambda kinds, most: False,
}
FEWEST = {"lead": _LEAD, "beta": 4, "window": _WINDOW, "never": None}  # That could settle it.


def chance_of_leading(a: int, b: int) -> float:
  """Returns P(X > 1/2) for X from Beta(a + 1, b + 1)."""
  return sum(math.comb(a + b + 1, j) for j in range(a + 1)) / 2 ** (a + b + 1)


def voters(rule: str, kinds: Classes) -> slice:
  """Returns which of the solutions that were drawn decide the answer."""
  return slice(-_WINDOW if rule == "window" and window(kinds, 0) else 0, None)


def _top_two(kinds: Classes) -> tuple[int, int]:
  counts = collections.Counter[Hashable](x for x in kinds if x is not None)
  a, b, *_ = [*sorted(counts.values(), reverse=True), 0, 0]
  return a, b


@dataclasses.dataclass(frozen=True)
class Solver:
  """Samples solutions to each question until its answer is settled, and then any repairs.

  Attributes:
    with_prefill: makes a generator whose responses start with a given text.
    takes_prefill: false for a chat endpoint, which must be asked to go on instead.
    judge: compares the solutions.
    most: the most solutions to a question, before repairs.
    stop: the name of a stopping rule.
    repairs: how many to try.
    seed: fixes all the samples.
  """

  with_prefill: Callable[[str], Generator]
  takes_prefill: bool
  judge: Consistency
  most: int
  stop: str
  repairs: int
  seed: int

  def solve(self, examples: Sequence[Example], start: int = 0) -> Iterator[list[Response]]:
    """Yields each example's responses from `start` on. The samples do not depend on `start`."""
    for first in range(start - start % _QUESTIONS_AT_ONCE, len(examples), _QUESTIONS_AT_ONCE):
      part = examples[first : first + _QUESTIONS_AT_ONCE]
      for place, (example, drawn) in enumerate(
        zip(part, self._drawn(part, first), strict=True), first
      ):
        if place >= start:
          yield self._repaired(example, drawn, place)

  def _drawn(self, examples: Sequence[Example], first: int) -> list[list[Response]]:
    generator, most = self.with_prefill(""), self.most
    drawn: list[list[Response]] = [[] for _ in examples]
    unsettled, count = list(range(len(examples))), min(most, FEWEST[self.stop] or most)
    for turn in itertools.count():
      stream = generator.generate([examples[i] for i in unsettled], count, self._seed(first, turn))
      for i, more in zip(list(unsettled), stream, strict=True):
        drawn[i] += more
        kinds = self._kinds(examples[i], drawn[i])
        if not more or len(kinds) >= most or RULES[self.stop](kinds, most):
          unsettled.remove(i)
          drawn[i] = drawn[i][voters(self.stop, kinds)]
      if not unsettled:
        break
      count = 1
    return drawn

  def _repaired(self, example: Example, drawn: list[Response], place: int) -> list[Response]:
    """Adds solutions that are resampled from the best one's first suspect step.

    A repair is judged like any other solution. The texts of two solutions are never spliced.
    """
    for turn in range(self.repairs):
      found = self._analysis(example, drawn)
      if found.best is None or (step := found.readings[found.best].first_suspect) is None:
        break
      kept = drawn[found.best].text[: found.readings[found.best].steps[step].start]
      drawn = drawn + self._continued(example, kept, self._seed("repair", place, turn))
    return drawn

  def _continued(self, example: Example, kept: str, seed: int) -> list[Response]:
    if self.takes_prefill or not kept:
      return next(self.with_prefill(kept).generate([example], 1, seed))
    asked = dataclasses.replace(example, question=example.question + _GO_ON + kept)
    found = next(self.with_prefill("").generate([asked], 1, seed))
    return [dataclasses.replace(x, text=kept + x.text) for x in found]

  def _analysis(self, example: Example, responses: Sequence[Response]) -> Analysis:
    return self.judge.analyse_responses(example.question, responses)

  def _kinds(self, example: Example, responses: Sequence[Response]) -> list[Hashable | None]:
    """Returns the class of each answer. Stopping needs no more, so the checker is not asked."""
    judge = dataclasses.replace(self.judge, checker=None)
    return [x.kind for x in judge.analyse_responses(example.question, responses).readings]

  def _seed(self, *parts: object) -> int:
    return int(settings.digest([self.seed, *parts]), 16) % 2**31
