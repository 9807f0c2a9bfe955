"""Partial rollouts (APRIL, arXiv:2509.18521): a step ends once enough groups have finished.

The others are paused, and go on under the next step's weights.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rl4reason.collecting.guide import Proposal
from rl4reason.rollouts.groups import Group, Rollout
from rl4reason.sampling.decoding.requests import Request
from rl4reason.sampling.sampler import Sampler

_OVERSAMPLING = 2  # How many times a step's groups are under way when it begins.


@dataclasses.dataclass(frozen=True, eq=False)
class Begun:
  """A group that has been drawn in step `step`, and not yet trained on."""

  proposal: Proposal
  request: Request
  step: int

  @property
  def sampled_tokens(self) -> int:
    """How many tokens its rows have so far."""
    rows = *self.request.group.rollouts, *self.request.turns.values()
    return sum(int(row.sampled.sum()) for row in rows)


@dataclasses.dataclass
class Backlog:
  """A stage's groups that are under way, the oldest first. Checkpoints hold them."""

  max_staleness: int
  groups: list[Begun] = dataclasses.field(default_factory=list)


class Taken(NamedTuple):
  """A finished group, with the number of its tokens that earlier weights sampled."""

  proposal: Proposal
  group: Group
  stale_tokens: int


def sample_partially(
  backlog: Backlog,
  sampler: Sampler,
  begin: Callable[[int], Sequence[tuple[Proposal, Request]]],
  wanted: int,
  step: int,
) -> list[Taken]:
  """Returns a step's groups, and leaves the others in the backlog.

  No group is dropped or starved: one that is `max_staleness` steps old is always waited for.

  Args:
    backlog: it is changed in place.
    sampler: has this step's weights.
    begin: draws a number of new groups.
    wanted: the groups of a step.
    step: its number.
  """
  missing = _OVERSAMPLING * wanted - len(backlog.groups)
  under_way = backlog.groups + [Begun(*x, step) for x in (begin(missing) if missing > 0 else ())]
  sampler.submit(x.request for x in under_way)
  due = {x.request for x in under_way if step - x.step >= backlog.max_staleness}
  finished: dict[Request, Group] = {}
  while (len(finished) < wanted or due - finished.keys()) and (some := sampler.take()):
    finished.update(some)
  paused = sampler.pause()
  paused |= {x: dataclasses.replace(x, group=group, turns={}) for x, group in finished.items()}
  chosen = [x for x in under_way if x.request in finished][: max(wanted, len(due))]
  backlog.groups = [
    dataclasses.replace(x, request=_without_experts(paused[x.request]))
    for x in under_way
    if x not in chosen
  ]
  return [Taken(x.proposal, finished[x.request], x.sampled_tokens) for x in chosen]


def stale_share(taken: Sequence[Taken]) -> float:
  """Returns the share of the groups' sampled tokens that earlier weights sampled."""
  tokens = np.sum([row.sampled.sum() for x in taken for row in x.group.rollouts])
  return float(sum(x.stale_tokens for x in taken) / max(1, tokens))


def _without_experts(request: Request) -> Request:
  """Drops a mixture's routing, which is large, and which new weights choose anew."""

  def bare(row: Rollout) -> Rollout:
    return dataclasses.replace(row, experts=None)

  group = dataclasses.replace(request.group, rollouts=tuple(map(bare, request.group.rollouts)))
  return dataclasses.replace(
    request, group=group, turns={i: bare(x) for i, x in request.turns.items()}
  )
