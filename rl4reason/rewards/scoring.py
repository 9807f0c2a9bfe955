"""Runs a reward over groups of responses.

A response is right when its `correct` term or measure is at least 1. Without one, a `Grade` says
so, or else a reward that is only ever 1, 0 or -1. Any other number does not tell right from wrong.
"""

import dataclasses
import functools
import math
import numbers
import random
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rl4reason.data.example import Example
from rl4reason.rewards.pool import WORKERS
from rl4reason.rewards.protocol import AnyReward, RewardHooks, Value, hooks_of, parts_of
from rl4reason.rollouts.responses import Response
from rl4reason.runtime import hosts, threads
from rl4reason.runtime.errors import TaskError
from rl4reason.runtime.threads import in_parallel
from rl4reason.runtime.user_code import UserCode

if TYPE_CHECKING:  # Graders must not import JAX.
  from rl4reason.rollouts.groups import Group

_QUICK_SECONDS = 1e-3
_NAMES_A_VERDICT = re.compile("(?i)accura|correct")

Case = tuple[Example, Sequence[Response]]


class Grade(float):
  """A reward that also says why it is what it is, so that time-outs are not taken for mistakes."""

  # "right", "wrong" or "no_answer"; "timeout" or "crashed" if the response made the grader give up;
  # "error" if the grader failed by itself; "unscored" if it does not apply.
  status: str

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

  function: Callable[[Example, Sequence[Response]], Any]

  by_group = True

  @property
  def waits(self) -> bool:
    """Whether the function is an `async def`."""
    return threads.is_async(self.function)

  def __call__(self, example: Example, responses: Sequence[Response]) -> Any:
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
  is_sum: bool = False  # Whether the total adds up several rewards, and so is never a verdict.
  # True where a grader failed, or where no reward applied, as TRL's None says.
  is_unscored: np.ndarray | None = None
  has_failed: np.ndarray | None = None  # True for the first of those two cases alone.

  @property
  def counts(self) -> np.ndarray:
    """Whether each response has a reward. The others are left out of their group."""
    return np.ones(len(self.total), bool) if self.is_unscored is None else ~self.is_unscored

  @property
  def correctness(self) -> np.ndarray:
    """The reward without its shaping terms."""
    unnamed = self.total if self.verdicts is None else self.verdicts
    return self.terms.get("correct", self.measures.get("correct", unnamed))

  @property
  def has_verdicts(self) -> bool:
    """Whether `right` means anything. A shaped number such as 0.9 may be right or wrong."""
    is_named = "correct" in self.terms or "correct" in self.measures or self.verdicts is not None
    return is_named or (not self.is_sum and bool(np.isin(self.total, (-1, 0, 1)).all()))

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
    """Returns the reward's terms and measures under the names with which they are logged."""
    parts = {"reward": self.terms, "measure": self.measures}
    return {f"{kind}/{name}": x for kind, part in parts.items() for name, x in part.items()}


def score_group(reward: AnyReward, example: Example, responses: Sequence[Response]) -> Scores:
  """Scores one group on this host. A fault in the reward is never taken for a wrong answer."""
  return _Scoring(reward, _hooked(reward), example, responses).result()


def start_scoring(reward: AnyReward, cases: Sequence[Case]) -> Callable[[], list[Scores]]:
  """Begins to score groups, and returns a function that waits for their scores.

  Plain rewards run at once, and asynchronous ones in the background. With several hosts, each
  scores its share, so all must make both calls in the same order.
  """
  started, parts = dict[int, _Scoring](), _hooked(reward)

  def begin() -> None:
    for number, (example, responses) in enumerate(cases):
      # An environment exists only on the primary host, which has played it.
      has_environment = any(response.environment is not None for response in responses)
      if hosts.index() == (0 if has_environment else number % hosts.count()):
        started[number] = _Scoring(reward, parts, example, responses)

  def finish() -> list[Scores]:
    try:
      shares = hosts.run_on_all(lambda: {number: x.result() for number, x in started.items()})
    finally:  # After a failure, the other requests would only cost time and money.
      for scoring in started.values():
        scoring.cancel()
    by_number = {number: scores for share in shares for number, scores in share.items()}
    return [by_number[number] for number in range(len(cases))]

  hosts.run_on_all(begin)
  return finish


def _hooked(reward: AnyReward) -> list[tuple[Any, RewardHooks]]:
  """Pairs each part of a reward with its hooks, so that many groups can share one lookup."""
  return [(part, hooks_of(part)) for part in parts_of(reward)]


class _Scoring:
  """The calls of each of a list of rewards on one group, some of which may still be running."""

  def __init__(
    self,
    reward: AnyReward,
    parts: list[tuple[Any, RewardHooks]],
    example: Example,
    responses: Sequence[Response],
  ) -> None:
    self._reward, self._example, self._responses = reward, example, responses
    with UserCode("reward", example):
      self._calls = [(hooks, self._begin(part, hooks)) for part, hooks in parts]

  def result(self) -> Scores:
    scores = [self._finish(hooks, futures) for hooks, futures in self._calls]
    return _summed(self._reward, scores) if isinstance(self._reward, list | tuple) else scores[0]

  def cancel(self) -> None:
    for future in (future for _, own in self._calls for future in own):
      future.cancel()

  def _begin(self, reward: Any, hooks: RewardHooks) -> list[Any]:
    """Returns a future for each response, or a single one for a reward that takes the group."""
    grade = functools.partial(reward, self._example)
    if hooks.by_group:
      return [threads.start(grade(self._responses))]
    values = (
      _concurrently(grade, self._responses) if hooks.concurrent else map(grade, self._responses)
    )
    return list(map(threads.start, values))

  def _finish(self, hooks: RewardHooks, futures: list[Any]) -> Scores:
    example, responses = self._example, self._responses
    with UserCode("reward", example):
      values = list(futures[0].result()) if hooks.by_group else [x.result() for x in futures]
      measure = hooks.measure
      measures = _by_name([measure(example, response) for response in responses] if measure else [])
    if len(values) != len(responses):
      raise TaskError(
        f"The reward gave {len(values)} values for {len(responses)} responses to {example}."
      )
    return _as_scores(values, measures, example)


def _as_scores(
  values: Sequence[Value], measures: dict[str, np.ndarray], example: Example
) -> Scores:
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
  is_graded = all(len(found) == 1 for found in by_row) and "unscored" not in statuses
  verdicts = np.array([status == "right" for status in statuses], float) if is_graded else None
  failed = np.array(["error" in x for x in by_row], bool)
  unscored = failed | np.array([x == ["unscored"] for x in by_row], bool)
  return Scores(
    total,
    _by_name(rows),
    statuses.count("timeout") + statuses.count("crashed"),
    int(failed.sum()),
    measures,
    verdicts,
    is_unscored=_if_any(unscored),
    has_failed=_if_any(failed),
  )


def _if_any(mask: np.ndarray) -> np.ndarray | None:
  return mask if mask.any() else None


def _summed(rewards: Sequence[Any], parts: Sequence[Scores]) -> Scores:
  """Adds up the scores of several rewards, each of which becomes a term under its own name.

  The verdicts are those of the first reward that names a term `correct`, or else gives grades, or
  else has "accuracy" or "correct" in its name.
  """
  terms: dict[str, np.ndarray] = {}
  names = list(map(_name_of, rewards))
  for number, (name, part) in enumerate(zip(names, parts, strict=True), 1):
    for key, values in (part.terms or {name: part.total}).items():
      terms[f"{key}_{number}" if key in terms else key] = values
  judges = [part.correctness for part in parts if part.verdicts is not None]
  judges += [
    x.total >= getattr(reward, "weight", 1)
    for reward, name, x in zip(rewards, names, parts, strict=True)
    if _NAMES_A_VERDICT.search(name)
  ]
  # A sum that lacks a failed grader's term cannot be compared with the others.
  failed = np.any([part.has_failed for part in parts if part.has_failed is not None], axis=0)
  return Scores(
    np.sum([part.total for part in parts], axis=0),
    terms,
    sum(part.timeouts for part in parts),
    int(failed.sum()),
    {name: values for part in parts for name, values in part.measures.items()},
    judges[0].astype(float) if judges else None,
    is_sum=len(parts) > 1,
    is_unscored=_if_any(failed | ~np.any([part.counts for part in parts], axis=0)),
    has_failed=_if_any(failed),
  )


def _name_of(reward: Any) -> str:
  """Returns a function's name, or the name of an object's class in snake case."""
  if inner := getattr(reward, "function", None) or getattr(reward, "func", None):
    return _name_of(inner)
  name = getattr(reward, "__name__", type(reward).__name__)
  return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower().strip("<>")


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
  """Returns the tokens that a task forces on a response (see `Group.script`), usually none."""
  script = hooks_of(reward).script
  return script(example, tokenizer, rng, every=every) if script else ()


def _is_finite_number(value: Any) -> bool:
  is_number = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
  return is_number and np.asarray(value).dtype.kind not in "USc" and math.isfinite(value)


@dataclasses.dataclass(frozen=True, eq=False)
class ScoredGroup:
  """A sampled group with the reward of each of its G responses."""

  group: "Group"
  scores: Scores
  # The objective whose dynamic sampling and overlong penalty `collect` has applied, if any.
  collected_for: Any = dataclasses.field(default=None, kw_only=True)

  @property
  def rewards(self) -> np.ndarray:
    """The total reward [G] of each response."""
    return self.scores.total

  @property
  def responses(self) -> Sequence[Response]:
    """The responses, as the reward saw them."""
    return self.group.responses
