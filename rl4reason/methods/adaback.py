"""AdaBack: each example searches for how much of its trace it needs (arXiv:2506.18110)."""

import dataclasses
import statistics
from collections.abc import Sequence
from dataclasses import field
from typing import Any

from rl4reason.collecting.guide import Guide, Outcome, Proposal
from rl4reason.models.tokenizer import Tokenizer
from rl4reason.runtime.settings import Probability, Share

Interval = tuple[float, float]


@dataclasses.dataclass(slots=True)
class AdaBack(Guide):
  """Reveals a random fraction of each trace, from an interval that adapts to the rewards.

  Each example has its own interval. A success lowers its upper end to the fraction revealed and
  resets its lower end to 0, and a failure moves its lower end to that fraction. An example that is
  drawn for the first time uses a moving average of the others' intervals.
  """

  threshold: float = 0.5  # A group whose mean reward reaches this has succeeded.
  max_revealed: Probability = 0.98  # The largest fraction of a trace that is revealed.
  unaided_share: Probability = 0.0  # The chance of revealing nothing, whatever the interval.
  averaging: Share = 0.2  # The weight of each new batch in the moving average of the intervals.
  # How far a failure raises the interval's upper end. In the published rule it never rises, so one
  # lucky success can leave an example failing for good.
  recovery: Probability = 0.0

  _intervals: dict[str, Interval] = field(default_factory=dict, init=False, repr=False)
  _average: Interval | None = field(default=None, init=False, repr=False)
  # The fraction that was drawn for each slot of the current batch.
  _drawn: dict[int, float] = field(default_factory=dict, init=False, repr=False)

  def propose(self, unguided: list[Proposal], tokenizer: Tokenizer, step: int) -> list[Proposal]:
    self._drawn = {p.slot: self._draw(p) for p in unguided if p.trace}
    # Scaling by limit + 1 lets a fraction below 1 round down to any length from 0 to the limit.
    return [
      p.hinted(int(self._drawn[p.slot] * (p.trace.limit + 1))) if p.trace else p for p in unguided
    ]

  def observe(self, outcomes: Sequence[Outcome], tokenizer: Tokenizer) -> list[Proposal]:
    self.record(
      [
        (o.proposal.index, self._drawn[o.proposal.slot], statistics.fmean(rewards))
        for o in outcomes
        if o.proposal.trace and len(rewards := o.scores.total[o.scores.counts])
      ]
    )
    return []

  def record(self, attempts: Sequence[tuple[int, float, float]]) -> None:
    """Updates the intervals from a batch of (example index, fraction revealed, mean reward)."""
    updated = []
    for index, fraction, reward in attempts:
      _, high = self._intervals.get(str(index), (0.0, self.max_revealed))
      failed = fraction, min(high + self.recovery, self.max_revealed)
      updated.append(failed if reward < self.threshold else (0.0, fraction))
      self._intervals[str(index)] = updated[-1]
    if updated:
      low, high = (
        (1 - self.averaging) * old + self.averaging * statistics.fmean(ends)
        for old, ends in zip(self._average_interval(), zip(*updated, strict=True), strict=True)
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
