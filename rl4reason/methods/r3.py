"""R3, the reverse curriculum: rollouts start at fixed points of the trace (arXiv:2402.05808)."""

import dataclasses
from typing import Literal

from rl4reason.collecting.guide import Guide, Proposal
from rl4reason.collecting.traces import Trace
from rl4reason.models.tokenizer import Tokenizer
from rl4reason.runtime.settings import Count

_LINE = r"[^\n]*\S"


def revealed_steps(steps: int, starts: int) -> list[int]:
  """Returns how many of a trace's `steps` are revealed at each of `starts` evenly spaced points.

  The last step is never revealed.
  """
  return [min(round(j * steps / starts), max(steps - 1, 0)) for j in range(starts)]


def start_lengths(trace: Trace, starts: int) -> list[int]:
  """Returns the hint's length in tokens at each of `starts` starting points.

  Hints end at the ends of lines or, if the trace has only one line, at the ends of words.
  """
  cuts = trace.steps(_LINE)
  return [[0, *cuts][steps] for steps in revealed_steps(len(cuts), starts)]


@dataclasses.dataclass(slots=True)
class ReverseCurriculum(Guide):
  """Starts rollouts from points of the trace on a fixed schedule, which ignores the rewards."""

  starts: Count = 5  # The number of starting points. The first is the prompt alone, with no hint.
  # "mixed" has all starts in every batch. "staged" begins nearest the answer and moves back.
  order: Literal["mixed", "staged"] = "mixed"
  steps_per_start: Count = 100  # For "staged". The last stage, with no hint, lasts to the end.

  def propose(self, unguided: list[Proposal], tokenizer: Tokenizer, step: int) -> list[Proposal]:
    return [
      p.hinted(start_lengths(p.trace, self.starts)[self._start(p, step)]) if p.trace else p
      for p in unguided
    ]

  def _start(self, proposal: Proposal, step: int) -> int:
    """Returns the index of the starting point for a proposal at a training step."""
    if self.order == "staged":
      return max(0, self.starts - 1 - step // self.steps_per_start)
    # In any `starts` consecutive epochs, each example gets each starting point once.
    return (proposal.index + proposal.visit) % self.starts
