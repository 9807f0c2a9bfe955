"""The order in which training draws its examples, and how far it has got."""

import dataclasses
import random
from collections.abc import Callable, Sequence
from typing import Any

from rl4reason.collecting.guide import Proposal
from rl4reason.collecting.traces import Traces
from rl4reason.data import dataset
from rl4reason.data.example import Example
from rl4reason.runtime.errors import TaskError, UserError
from rl4reason.sampling.prompts import Prompter

_MOST_DROPPED = 1000

Keep = Callable[[Example], object]  # Tells whether to train on an example that was drawn.


class ExampleStream:
  """An endless stream of training examples, shuffled anew in each epoch, as `train` draws them.

  It also remembers how much of each expert trace the model has been shown.
  """

  def __init__(self, examples: Sequence[Example], seed: int = 0) -> None:
    """Starts the stream. The order depends on `seed` and on the number of `examples` alone."""
    if not len(examples):
      raise UserError("There are no examples to train on.")
    self.examples, self._seed = examples, seed
    self._position = 0
    self._traces_used: dict[str, int] = {}
    self._traces: tuple[object, Prompter, Traces] | None = None

  def take(self, count: int) -> list[Example]:
    """Returns the next `count` examples."""
    return [proposal.example for proposal in self.propose(count, 1, None)]

  def get_state(self) -> dict[str, Any]:
    """Returns JSON data from which `set_state` continues the stream."""
    return {"position": self._position, "traces_used": dict(self._traces_used)}

  def set_state(self, state: dict[str, Any]) -> None:
    """Continues from the point at which `get_state` returned `state`."""
    self._position, self._traces_used = state["position"], dict(state["traces_used"])
    self._traces = None

  def propose(self, count: int, n: int, traces: Traces | None) -> list[Proposal]:
    """Returns the next `count` examples as plain RL proposes them: `n` rows with no prefix."""
    proposals = []
    for slot, (index, visit) in enumerate(self._next(count)):
      example, trace = self.examples[index], traces.get(index) if traces else None
      rng = random.Random(f"{self._seed} {self._position + slot}")
      proposals.append(
        Proposal(slot, index, visit, rng, example, trace, example.question, ((),) * n)
      )
    self._position += len(proposals)
    return proposals

  def propose_kept(self, count: int, n: int, traces: Traces | None, keep: Keep) -> list[Proposal]:
    """Returns what `propose` would, had the examples that `keep` drops not been in the stream."""
    kept, dropped = list[Proposal](), 0
    while len(kept) < count and (drawn := self.propose(1, n, traces)):
      if keep(drawn[0].example):
        kept.append(dataclasses.replace(drawn[0], slot=len(kept)))
        dropped = 0
      elif (dropped := dropped + 1) >= max(_MOST_DROPPED, 2 * len(self.examples)):
        raise TaskError(f"keep has dropped {dropped} draws in a row, which cover every example.")
    return kept

  def tokenized(self, prompter: Prompter, room: int, marker: str | None) -> tuple[Prompter, Traces]:
    """Returns the prompter to use for this step, and the examples' tokenised expert traces.

    Both cache token ids, so those of the last call are reused if its arguments were the same.
    """
    inputs = (
      id(prompter.tokenizer),
      prompter.config,
      prompter.agent or id(prompter.environment),
      room,
      marker,
    )
    if self._traces is None or self._traces[0] != inputs:
      traces = Traces(self.examples, prompter, room, marker)
      traces.used = self._traces_used
      self._traces = inputs, prompter, traces
    return self._traces[1:]

  def _next(self, count: int) -> list[tuple[int, int]]:
    """Returns the index of each of the next examples, with how often it was drawn before."""
    size, first = len(self.examples), self._position
    indices = dataset.draw(size, self._seed, first, count)
    return [(index, (first + slot) // size) for slot, index in enumerate(indices)]


class StepExamples(ExampleStream):
  """The examples that a caller chose for one step. Each is drawn once, in the given order."""

  def __init__(self, examples: Sequence[Example], step: int) -> None:
    super().__init__(examples, seed=step)
    self._step = step

  def _next(self, count: int) -> list[tuple[int, int]]:
    end = min(self._position + count, len(self.examples))
    return [(index, self._step) for index in range(self._position, end)]
