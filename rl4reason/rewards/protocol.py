"""What a reward is: a function of an example and a response, which may offer some more hooks."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from rl4reason.data.example import Example
from rl4reason.rollouts.responses import Response

Value = float | Mapping[str, float]  # A number, or named terms that are summed.
Respond = Callable[[Sequence[Example]], Sequence[Response]]  # Decodes greedily.


@runtime_checkable
class Reward(Protocol):
  """Scores one response. Any function of this form is a reward."""

  def __call__(self, example: Example, response: Response, /) -> Value:
    """Returns a finite number, or a dict of named terms that are summed and logged one by one."""


@runtime_checkable
class RewardByGroup(Protocol):
  """Scores all the responses to an example together, as a `GroupReward` does."""

  @property
  def by_group(self) -> bool:
    """Always true."""

  def __call__(self, example: Example, responses: Sequence[Response], /) -> Sequence[Value]:
    """Returns a value for each response."""


AnyReward = Reward | RewardByGroup


class Report(NamedTuple):
  """What a task makes of a held-out evaluation."""

  metrics: dict[str, Any]  # As JSON.
  files: dict[str, bytes]  # For the workdir, by name.


@dataclasses.dataclass(frozen=True)
class RewardHooks:
  """The optional attributes of a reward, with the values that stand for their absence.

  Attributes:
    by_group: whether it is a `RewardByGroup`.
    concurrent: whether threads may score several responses at once.
    answer_format: the format in which prompts should ask for the final answer.
    can_grade: tells whether an example has a usable answer; the others are left out.
    measure: returns metrics of a response that are logged but earn nothing.
    report: adds metrics and files to each held-out evaluation.
    script: returns the tokens that a task forces on its responses; see `Group.script`.
  """

  by_group: bool = False
  concurrent: bool = False
  answer_format: str | None = None
  can_grade: Callable[[Example], bool] | None = None
  measure: Callable[[Example, Response], Mapping[str, float]] | None = None
  report: Callable[[Sequence[Example], Sequence[Response], Respond], Report] | None = None
  script: Callable[..., Any] | None = None


def hooks_of(reward: object) -> RewardHooks:
  """Returns the hooks that `reward` has."""
  names = [field.name for field in dataclasses.fields(RewardHooks) if hasattr(reward, field.name)]
  return RewardHooks(**{name: getattr(reward, name) for name in names})
