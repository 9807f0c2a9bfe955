"""R3, the reverse curriculum: rollouts start at fixed places in the trace (arXiv:2402.05808)."""

import dataclasses
from typing import Literal

from rl4reason.models.tokenizer import Tokenizer
from rl4reason.runtime.settings import Count
from rl4reason.training.guide import Guide, Proposal
from rl4reason.training.traces import Trace

_LINE, _WORD = r"[^\n]*\S", r"\S+"


def revealed_steps(steps: int, starts: int) -> list[int]:
  """How many of a trace's steps each start is given. The last step is never among them."""
  return [min(round(j * steps / starts), max(steps - 1, 0)) for j in range(starts)]


def start_lengths(trace: Trace, starts: int) -> list[int]:
  """The hint of each start, in tokens: at line ends, or between words if there is one line."""
  cuts = lines if len(lines := trace.cuts(_LINE)) > 1 else trace.cuts(_WORD)
  return [[0, *cuts][steps] for steps in revealed_steps(len(cuts), starts)]


@dataclasses.dataclass(slots=True)
class ReverseCurriculum(Guide):
  """A schedule that does not adapt to the policy. The first start is the empty prefix."""

  starts: Count = 5
  # "mixed" has all starts in every batch. "staged" begins nearest the answer and moves back.
  order: Literal["mixed", "staged"] = "mixed"
  steps_per_start: Count = 100  # When staged. The empty prefix then lasts to the end.

  def propose(self, unguided: list[Proposal], tokenizer: Tokenizer, step: int) -> list[Proposal]:
    return [
      p.hinted(start_lengths(p.trace, self.starts)[self._start(p, step)]) if p.trace else p
      for p in unguided
    ]

  def _start(self, proposal: Proposal, step: int) -> int:
    if self.order == "staged":
      return max(0, self.starts - 1 - step // self.steps_per_start)
    # Any `starts` epochs in a row hold every pair of example and start once.
    return (proposal.index + proposal.visit) % self.starts
