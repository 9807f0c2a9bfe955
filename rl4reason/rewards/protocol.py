"""What a reward is: a function of an example and a response, which may offer some more hooks."""

import dataclasses
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from rl4reason.data.example import Example
from rl4reason.rollouts.responses import Response
from rl4reason.runtime.threads import is_async

Value = float | Mapping[str, float]  # A number, or named terms that are summed.
NO_TESTS = "no tests were found in it"
Respond = Callable[[Sequence[Example]], Sequence[Response]]  # Decodes greedily.


@runtime_checkable
class Reward(Protocol):
  """Scores one response. Any function of this form is a reward, and so is an `async def`."""

  def __call__(self, example: Example, response: Response, /) -> Value | Awaitable[Value]:
    """Returns a finite number, or a dict of named terms that are summed and logged one by one."""


@runtime_checkable
class RewardByGroup(Protocol):
  """Scores all the responses to an example together, as a `GroupReward` does."""

  @property
  def by_group(self) -> bool:
    """Always true."""

  def __call__(self, example: Example, responses: Sequence[Response], /) -> Any:
    """Returns a value for each response, or an awaitable of those."""


OneReward = Reward | RewardByGroup
AnyReward = OneReward | Sequence[OneReward]  # Several are summed.


class Report(NamedTuple):
  """What a task makes of a held-out evaluation."""

  metrics: dict[str, Any]  # As JSON.
  files: dict[str, bytes]  # For the workdir, by name.


@dataclasses.dataclass(frozen=True)
class RewardHooks:
  """The optional attributes of a reward, with the values that stand for their absence.

  Attributes:
    by_group: whether it is a `RewardByGroup`.
    compares_responses: whether a response's value may depend on the others of its group.
    waits: whether it is asynchronous, so that sampling should go on while it runs.
    needs_answer: false if it can grade an example that has no gold answer.
    concurrent: whether threads may score several responses at once.
    answer_format: the format in which prompts should ask for the final answer.
    can_grade: tells whether an example has a usable answer; the others are left out.
    may_grade: a quick first part of `can_grade`, if that is too slow for a whole training set.
    why_ungradable: says why `can_grade` refuses an example, as a clause about it.
    gold_response: returns the text of a response that gives an example's answer, or None.
    reference_response: returns an example's solution as the text of a response, or None.
    measure: returns metrics of a response that are logged but earn nothing.
    report: adds metrics and files to each held-out evaluation.
    script: returns the tokens that a task forces on its responses; see `Group.script`.
  """

  by_group: bool = False
  compares_responses: bool = False
  waits: bool = False
  needs_answer: bool = True
  concurrent: bool = False
  answer_format: str | None = None
  can_grade: Callable[[Example], bool] | None = None
  may_grade: Callable[[Example], bool] | None = None
  why_ungradable: Callable[[Example], str | None] | None = None
  gold_response: Callable[[Example], str | None] | None = None
  reference_response: Callable[[Example], str | None] | None = None
  measure: Callable[[Example, Response], Mapping[str, float]] | None = None
  report: Callable[[Sequence[Example], Sequence[Response], Respond], Report] | None = None
  script: Callable[..., Any] | None = None


def parts_of(reward: Any) -> list[Any]:
  """Returns the rewards of a list, or else `reward` alone."""
  return list(reward) if isinstance(reward, list | tuple) else [reward]


def hooks_of(reward: object) -> RewardHooks:
  """Returns the hooks that `reward` has. A list has those of all its rewards."""
  if isinstance(reward, list | tuple):
    return _merged(list(map(hooks_of, reward)))
  hooks = {x.name: getattr(reward, x.name) for x in _HOOKS if hasattr(reward, x.name)}
  hooks.setdefault("compares_responses", hooks.get("by_group", False))
  hooks.setdefault("may_grade", hooks.get("can_grade"))
  hooks.setdefault("waits", is_async(reward))
  return RewardHooks(**hooks)


def sorts_out_answers(reward: object) -> bool:
  """Returns whether a reward may be given examples without an answer, to grade or to refuse."""
  hooks = hooks_of(reward)
  return bool(hooks.can_grade) or not hooks.needs_answer


def _merged(parts: Sequence[RewardHooks]) -> RewardHooks:
  def given(name: str) -> list[Any]:
    return [getattr(part, name) for part in parts if getattr(part, name)]

  def all_of(name: str) -> Callable[[Example], bool] | None:
    hooks = given(name)
    return (lambda example: all(hook(example) for hook in hooks)) if hooks else None

  def report(*args: Any) -> Report:
    reports = [hook(*args) for hook in given("report")]
    return Report(
      *({k: x for own in dicts for k, x in own.items()} for dicts in zip(*reports, strict=True))
    )

  return RewardHooks(
    compares_responses=bool(given("compares_responses")),
    waits=bool(given("waits")),
    needs_answer=bool(given("needs_answer")),
    answer_format=next(iter(given("answer_format")), None),
    can_grade=all_of("can_grade"),
    may_grade=all_of("may_grade"),
    why_ungradable=next(iter(given("why_ungradable")), None),
    report=report if given("report") else None,
    script=next(iter(given("script")), None),
  )


_HOOKS = dataclasses.fields(RewardHooks)
