"""Runs a reward over groups of responses.

A response is right when its `correct` term or measure is at least 1. Without one, a `Grade` says
so, or else a reward that is only ever 1, 0 or -1. Any other number does not tell right from wrong.
"""

import dataclasses
import functools
import math
import numbers
import random
import time
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rl4reason.data.example import Example
from rl4reason.rewards.pool import WORKERS
from rl4reason.rewards.protocol import AnyReward, Value, hooks_of
from rl4reason.rollouts.responses import Response
from rl4reason.runtime.errors import TaskError
from rl4reason.runtime.threads import in_parallel
from rl4reason.runtime.user_code import UserCode

_QUICK_SECONDS = 1e-3


class Grade(float):
  """A reward that also says why it is what it is, so that time-outs are not taken for mistakes."""

  status: str  # right, wrong, no_answer, timeout or error

  def __new__(cls, value: float, status: str = "") -> "Grade":
    grade = super().__new__(cls, value)
    grade.status = status or ("right" if value >= 1 else "wrong")
    return grade

  # Shaping a grade, as in `grade - 0.001 * length`, leaves its verdict on the response as it is.
  def __add__(self, other: Any) -> Any:
    return self._shaped(float(self) + other, other)

  def __sub__(self, other: Any) -> Any:
    return self._shaped(float(self) - other, other)

  def __mul__(self, other: Any) -> Any:
    return self._shaped(float(self) * other, other)

  __radd__, __rmul__ = __add__, __mul__

  def _shaped(self, value: Any, other: Any) -> Any:
    is_plain = isinstance(other, int | float) and not isinstance(other, Grade)
    return Grade(value, self.status) if is_plain else value


@dataclasses.dataclass(frozen=True)
class GroupReward:
  """Marks `function(example, responses) -> values` as scoring a whole group. Use as a decorator."""

  function: Callable[[Example, Sequence[Response]], Sequence[Value]]

  by_group = True

  def __call__(self, example: Example, responses: Sequence[Response]) -> Sequence[Value]:
    return self.function(example, responses)


@dataclasses.dataclass(frozen=True, eq=False)
class Scores:
  """A group's rewards. All arrays are [G]."""

  total: np.ndarray
  terms: dict[str, np.ndarray]
  timeouts: int = 0
  errors: int = 0
  measures: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
  verdicts: np.ndarray | None = None  # 1 where a response's `Grade` says right, if each has one.

  @property
  def correctness(self) -> np.ndarray:
    """The reward without its shaping terms."""
    unnamed = self.total if self.verdicts is None else self.verdicts
    return self.terms.get("correct", self.measures.get("correct", unnamed))

  @property
  def has_verdicts(self) -> bool:
    """Whether `right` means anything. A shaped number such as 0.9 may be right or wrong."""
    is_named = "correct" in self.terms or "correct" in self.measures or self.verdicts is not None
    return is_named or bool(np.isin(self.total, (-1, 0, 1)).all())

  def known_right(self, needed_by: str) -> np.ndarray:
    """Returns `right`, or refuses if the reward does not tell right from wrong."""
    if not self.has_verdicts:
      raise TaskError(
        f"{needed_by} must know which responses are right, and rewards such as "
        f'{self.total.max():g} do not say. Return {{"correct": 0 or 1, "shaping": the rest}}.'
      )
    return self.right

  @property
  def right(self) -> np.ndarray:
    return self.correctness >= 1

  def named(self) -> dict[str, np.ndarray]:
    """The terms and the measures, as they are logged."""
    parts = {"reward": self.terms, "measure": self.measures}
    return {f"{kind}/{name}": x for kind, part in parts.items() for name, x in part.items()}


def score_group(reward: AnyReward, example: Example, responses: Sequence[Response]) -> Scores:
  """Scores one group. A fault in the reward is never taken for a wrong answer."""
  hooks, function = hooks_of(reward), typing.cast(Callable[..., Any], reward)
  with UserCode("reward", example):
    if hooks.by_group:
      values = list(function(example, responses))
    elif hooks.concurrent:
      values = _concurrently(functools.partial(function, example), responses)
    else:
      values = [function(example, response) for response in responses]
    measure = hooks.measure
    measured = [measure(example, response) for response in responses] if measure else []
    measures = _by_name(measured)
  if len(values) != len(responses):
    raise TaskError(
      f"The reward gave {len(values)} values for {len(responses)} responses to {example}."
    )
  rows = [value if isinstance(value, Mapping) else {"": value} for value in values]
  for row, value in zip(rows, values, strict=True):
    if not all(isinstance(name, str) and _is_finite_number(x) for name, x in row.items()):
      raise TaskError(
        f"The reward returned {value!r:.80} for the example {example}. "
        "It must return a finite number, or a dict from names to finite numbers."
      )
  total = np.array([math.fsum(map(float, row.values())) for row in rows])
  by_row = [[x.status for x in row.values() if isinstance(x, Grade)] for row in rows]
  statuses = [status for found in by_row for status in found]
  is_graded = all(len(found) == 1 for found in by_row)
  verdicts = np.array([status == "right" for status in statuses], float) if is_graded else None
  failures = statuses.count("timeout"), statuses.count("error")
  return Scores(total, _by_name(rows), *failures, measures, verdicts)


def _by_name(rows: Sequence[Mapping[str, float]]) -> dict[str, np.ndarray]:
  names = sorted({name for row in rows for name in row} - {""})
  return {name: np.array([float(row.get(name, 0)) for row in rows]) for name in names}


def _concurrently(grade: Callable[[Response], Value], responses: Sequence[Response]) -> list[Value]:
  """Threads cost more than a quick grade does, so they start only after a slow one."""
  values: list[Value] = []
  while len(values) < len(responses):
    started = time.perf_counter()
    values.append(grade(responses[len(values)]))
    if time.perf_counter() - started > _QUICK_SECONDS:
      values += in_parallel(grade, responses[len(values) :], WORKERS)
  return values


def script_of(
  reward: AnyReward | None,
  example: Example,
  tokenizer: Any,
  rng: random.Random,
  *,
  every: bool = False,
) -> Any:
  """The tokens that a task forces on its responses (see `Group.script`). Most force none."""
  script = hooks_of(reward).script
  return script(example, tokenizer, rng, every=every) if script else ()


def _is_finite_number(value: Any) -> bool:
  is_number = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
  return is_number and np.asarray(value).dtype.kind not in "USc" and math.isfinite(value)
