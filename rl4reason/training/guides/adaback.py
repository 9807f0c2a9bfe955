"""AdaBack: each example searches for how much of its trace it needs (arXiv:2506.18110)."""

import dataclasses
import statistics
from collections.abc import Sequence
from dataclasses import field
from typing import Any

from rl4reason.models.tokenizer import Tokenizer
from rl4reason.runtime.settings import Probability, Share
from rl4reason.training.guide import Guide, Outcome, Proposal

Interval = tuple[float, float]


@dataclasses.dataclass(slots=True)
class AdaBack(Guide):
  """The share revealed is drawn from the example's interval, or at first from the average one."""

  threshold: float = 0.5  # A group whose mean reward reaches this has succeeded.
  max_revealed: Probability = 0.98
  unaided_share: Probability = 0.0  # The chance of revealing nothing, whatever the interval.
  averaging: Share = 0.2  # The weight of a batch in the average interval.
  # How far a failure raises the interval's top. In the published rule it never rises, so one
  # lucky success can leave an example failing for good.
  recovery: Probability = 0.0

  _intervals: dict[str, Interval] = field(default_factory=dict, init=False, repr=False)
  _average: Interval | None = field(default=None, init=False, repr=False)
  _drawn: dict[int, float] = field(default_factory=dict, init=False, repr=False)  # By slot.

  def propose(self, unguided: list[Proposal], tokenizer: Tokenizer, step: int) -> list[Proposal]:
    self._drawn = {p.slot: self._draw(p) for p in unguided if p.trace}
    # The units are the tokens that may be shown, and the first one that may not.
    return [
      p.hinted(int(self._drawn[p.slot] * (p.trace.limit + 1))) if p.trace else p for p in unguided
    ]

  def observe(self, outcomes: Sequence[Outcome], tokenizer: Tokenizer) -> list[Proposal]:
    self.record(
      [
        (o.proposal.index, self._drawn[o.proposal.slot], statistics.fmean(o.scores.total))
        for o in outcomes
        if o.proposal.trace
      ]
    )
    return []

  def record(self, attempts: Sequence[tuple[int, float, float]]) -> None:
    """Takes in a batch. An attempt is an example's index, the share revealed and the reward."""
    seen = []
    for index, share, reward in attempts:
      _, high = self._intervals.get(str(index), (0.0, self.max_revealed))
      failed = share, min(high + self.recovery, self.max_revealed)
      seen.append(failed if reward < self.threshold else (0.0, share))
      self._intervals[str(index)] = seen[-1]
    if seen:
      low, high = (
        (1 - self.averaging) * old + self.averaging * statistics.fmean(ends)
        for old, ends in zip(self._average_interval(), zip(*seen, strict=True), strict=True)
      )
      self._average = low, high

  def metrics(self, chosen: Sequence[Outcome]) -> dict[str, float]:
    return dict(zip(("low", "high"), self._average_interval(), strict=True))

  def get_state(self) -> Any:
    return {"intervals": self._intervals, "average": self._average}

  def set_state(self, state: Any) -> None:
    self._intervals, self._average = dict(state["intervals"]), state["average"]

  def _average_interval(self) -> Interval:
    return self._average or (0.0, self.max_revealed)

  def _draw(self, proposal: Proposal) -> float:
    if proposal.rng.random() < self.unaided_share:
      return 0.0
    interval = self._intervals.get(str(proposal.index)) or self._average_interval()
    return proposal.rng.uniform(*interval)
