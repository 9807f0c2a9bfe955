"""Guides decide what each group starts from. The base class is plain RL: the prompt alone."""

import dataclasses
import random
from collections.abc import Sequence
from typing import Any, ClassVar

from rl4reason.collecting.traces import Trace
from rl4reason.data.example import Example
from rl4reason.learner.objectives import Imitation, Objective
from rl4reason.models.tokenizer import Tokenizer
from rl4reason.rewards.scoring import ScoredGroup
from rl4reason.rollouts.groups import Tokens
from rl4reason.sampling.environments import AnyEnvironment


@dataclasses.dataclass(frozen=True, eq=False)
class Proposal:
  """A group to sample. A guide may `dataclasses.replace` its question, prefixes and quoted."""

  slot: int  # Its index in the batch. A later proposal for a slot replaces the earlier one.
  index: int  # The example's index in the training set.
  visit: int  # How often the example was drawn before.
  rng: random.Random  # Seeded by the run and the draw.
  example: Example
  trace: Trace | None
  question: str  # What the prompt is made from.
  prefixes: tuple[Tokens, ...]  # For each row, the expert's token ids that it must start with.
  quoted: int = 0  # How many of the trace's tokens the question holds.

  def hinted(self, length: int) -> "Proposal":
    """Returns a copy whose rows all start from up to `length` tokens of the trace, if any."""
    hint = self.trace.hint(length) if self.trace else ()
    return dataclasses.replace(self, prefixes=(hint,) * len(self.prefixes))

  def revealed(self) -> list[int]:
    """Returns how many of the trace's tokens each row is shown."""
    return [self.quoted + len(prefix) for prefix in self.prefixes]


@dataclasses.dataclass(frozen=True, eq=False)
class Outcome(ScoredGroup):
  """A scored group, with the proposal that it was sampled from."""

  proposal: Proposal


class Guide:
  """Subclass this to start groups from hints.

  A guide must be a function of its arguments and its state, so that a resumed run, and every
  host, makes the same choices.
  """

  __slots__ = ()

  # True if what `observe` does with an outcome depends on no other slot's. It is then called as
  # groups finish, and retries join the queue without waiting for the round's longest response.
  observes_groups_apart: ClassVar[bool] = False

  def check(self, config: Any) -> None:
    """Raises a `UserError` if the guide makes no sense with a `Config`. `train` calls this."""

  def check_sampling(
    self, objective: Objective, n: int, environment: AnyEnvironment | None
  ) -> None:
    """Raises a `UserError` if the guide makes no sense with these. `collect` calls this too."""

  def propose(self, unguided: list[Proposal], tokenizer: Tokenizer, step: int) -> list[Proposal]:
    """Returns the first round's proposals, given the ones that plain RL would make."""
    return unguided

  def observe(self, outcomes: Sequence[Outcome], tokenizer: Tokenizer) -> list[Proposal]:
    """Sees a round's rewards, and returns proposals for another round, or none."""
    return []

  def choose(self, outcomes: Sequence[Outcome]) -> Outcome:
    """Returns the outcome to train on, given all of one slot's in the order of their rounds."""
    return outcomes[-1]

  def imitation(self) -> Imitation | None:
    """Returns the loss on the prefixes, or None if they are only context."""
    return None

  def metrics(self, chosen: Sequence[Outcome]) -> dict[str, float]:
    """Returns metrics of a step's chosen outcomes, which are logged as `guide/NAME`."""
    return {}

  def get_state(self) -> Any:
    """Returns what the guide has learned, as JSON data that is saved with every checkpoint."""
    return None

  def set_state(self, state: Any) -> None:
    """Restores what `get_state` returned."""


def is_plain(guide: Guide) -> bool:
  """Returns whether `guide` is the base class, which reads no traces."""
  return type(guide) is Guide


def reacts_to_rewards(guide: Guide) -> bool:
  """Returns whether the guide's next proposals, or its choices, may depend on any outcome."""
  return type(guide).observe is not Guide.observe or type(guide).choose is not Guide.choose
