"""Guides decide what each group starts from. The base class is plain RL: the prompt alone."""

import dataclasses
import random
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from rl4reason.data.example import Example
from rl4reason.models.tokenizer import Tokenizer
from rl4reason.rewards.scoring import Scores
from rl4reason.rollouts.groups import Group, Tokens
from rl4reason.rollouts.responses import Response
from rl4reason.runtime.errors import UserError, suggest
from rl4reason.training.traces import Trace

if TYPE_CHECKING:
  from rl4reason.training.config import Config


@dataclasses.dataclass(frozen=True, eq=False)
class Proposal:
  """A group to sample. A guide changes the last three fields, with `dataclasses.replace`."""

  slot: int  # Its place in the batch. A later proposal for a slot replaces the earlier one.
  index: int  # The example's place in the training set.
  visit: int  # How often the example was drawn before.
  rng: random.Random  # Seeded by the run and the draw.
  example: Example
  trace: Trace | None
  question: str  # What the prompt is made from.
  prefixes: tuple[Tokens, ...]  # For each row, the expert's token ids that it must start with.
  quoted: int = 0  # How many of the trace's tokens the question holds.

  def hinted(self, length: int) -> "Proposal":
    """With every row starting from up to `length` tokens of the trace, if there is one."""
    hint = self.trace.hint(length) if self.trace else ()
    return dataclasses.replace(self, prefixes=(hint,) * len(self.prefixes))

  def revealed(self) -> list[int]:
    """How many of the trace's tokens each row is shown."""
    return [self.quoted + len(prefix) for prefix in self.prefixes]


@dataclasses.dataclass(frozen=True, eq=False)
class Outcome:
  """A proposal, sampled and scored."""

  proposal: Proposal
  group: Group
  responses: list[Response]
  scores: Scores


@dataclasses.dataclass(frozen=True)
class Imitation:
  """A loss on the expert's tokens, which are otherwise only read."""

  gain: Callable[[Any], Any]  # What to raise, as a function of the tokens' log-probabilities.
  # None scales the gain by the row's advantage, and the whole group then shares one baseline.
  # A number makes it a term of its own: this times the mean over an update's expert tokens.
  weight: float | None = None


class Guide:
  """Subclass this to start groups from hints.

  A guide must be a function of its arguments and its state, so that a resumed run, and every
  host, makes the same choices.
  """

  __slots__ = ()

  @staticmethod
  def named(name: str) -> "Guide":
    """A shipped guide with its paper's settings: none, luffy, r3, adaback or bread."""
    from rl4reason.training.guides import GUIDES

    if name not in GUIDES:
      raise UserError(f"There is no guide '{name}'. {suggest(name, GUIDES)}")
    return GUIDES[name]()

  def check(self, config: "Config") -> None:
    """Raises a `UserError` if the guide makes no sense with the rest of `config`."""

  def propose(self, unguided: list[Proposal], tokenizer: Tokenizer, step: int) -> list[Proposal]:
    """The first round's proposals, given the ones that plain RL would make."""
    return unguided

  def observe(self, outcomes: Sequence[Outcome], tokenizer: Tokenizer) -> list[Proposal]:
    """Sees a round's rewards, and returns proposals for another round, or none."""
    return []

  def choose(self, outcomes: Sequence[Outcome]) -> Outcome:
    """Which of a slot's outcomes, given in the order of their rounds, is trained on."""
    return outcomes[-1]

  def imitation(self) -> Imitation | None:
    """The loss on the prefixes, if they have one."""
    return None

  def metrics(self, chosen: Sequence[Outcome]) -> dict[str, float]:
    """Metrics to log for a step, as `guide/NAME`."""
    return {}

  def get_state(self) -> Any:
    """JSON data, saved with every checkpoint."""
    return None

  def set_state(self, state: Any) -> None:
    """Restores what `get_state` returned."""


def is_plain(guide: Guide) -> bool:
  """Whether it is the base class, which reads no traces."""
  return type(guide) is Guide
