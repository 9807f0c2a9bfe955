"""Guides decide what each group starts from. The base class is plain RL: the prompt alone."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from rl4reason.data.example import Example
from rl4reason.models.tokenizer import Tokenizer
from rl4reason.rewards.scoring import Scores
from rl4reason.sampling.responses import Response
from rl4reason.sampling.rollouts import Group, Tokens


@dataclasses.dataclass(frozen=True, eq=False)
class Proposal:
  """A group to sample. A guide changes the last two fields, with `dataclasses.replace`."""

  slot: int  # Its place in the batch. A later proposal for a slot replaces the earlier one.
  index: int  # The example's place in the training set.
  example: Example
  question: str  # What the prompt is made from.
  prefixes: tuple[Tokens, ...]  # For each row, the expert's token ids that it must start with.


@dataclasses.dataclass(frozen=True, eq=False)
class Outcome:
  """A proposal, sampled and scored."""

  proposal: Proposal
  group: Group
  responses: list[Response]
  scores: Scores


class Guide:
  """Subclass this to start groups from hints.

  A guide must be a function of its arguments and its state, so that a resumed run, and every
  host, makes the same choices.
  """

  def propose(self, unguided: list[Proposal], tokenizer: Tokenizer, step: int) -> list[Proposal]:
    """The first round's proposals, given the ones that plain RL would make."""
    return unguided

  def observe(self, outcomes: Sequence[Outcome], tokenizer: Tokenizer) -> list[Proposal]:
    """Sees a round's rewards, and returns proposals for another round, or none."""
    return []

  def choose(self, outcomes: Sequence[Outcome]) -> Outcome:
    """Which of a slot's outcomes, given in the order of their rounds, is trained on."""
    return outcomes[-1]

  def get_state(self) -> Any:
    """JSON data, saved with every checkpoint."""
    return None

  def set_state(self, state: Any) -> None:
    """Restores what `get_state` returned."""
