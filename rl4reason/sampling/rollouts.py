"""Rollouts: token sequences in which every token knows where it came from.

The host keeps them ragged, as `Group`s. `pack` lays groups out for the devices.
"""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any

import flax.struct
import numpy as np

from rl4reason.sampling.responses import Finish

Tokens = Sequence[int] | np.ndarray

_SHORTEST_BUCKET = 16


class Source(enum.IntEnum):
  PAD = 0
  PROMPT = 1
  EXPERT = 2
  POLICY = 3
  OBSERVATION = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Rollout:
  """What follows a prompt. All arrays are [T].

  `logprobs` and `entropy` are those of the tempered distribution before top-k and top-p, and are
  zero for tokens that were not sampled. `finish` is None while there is more to sample.
  """

  tokens: np.ndarray
  source: np.ndarray
  logprobs: np.ndarray
  entropy: np.ndarray
  finish: Finish | None = None

  @classmethod
  def given(cls, tokens: Tokens = (), source: Source = Source.EXPERT) -> "Rollout":
    """Tokens that the policy did not choose."""
    zeros = np.zeros(len(tokens), np.float32)
    return cls(np.asarray(tokens, np.int32), np.full(len(tokens), source, np.int8), zeros, zeros)

  def then(self, more: "Rollout") -> "Rollout":
    """This rollout with `more` appended. Ids are only ever appended, never tokenised again."""
    return Rollout(
      np.concatenate([self.tokens, more.tokens]),
      np.concatenate([self.source, more.source]),
      np.concatenate([self.logprobs, more.logprobs]),
      np.concatenate([self.entropy, more.entropy]),
      more.finish,
    )

  def cut(self, length: int) -> "Rollout":
    """This rollout as a limit of `length` tokens would have left it."""
    if len(self.tokens) <= length:
      return self
    kept = np.s_[:length]
    return Rollout(
      self.tokens[kept], self.source[kept], self.logprobs[kept], self.entropy[kept], "length"
    )

  @property
  def sampled(self) -> np.ndarray:
    return self.source == Source.POLICY


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
  """One prompt with its rollouts."""

  prompt: np.ndarray
  rollouts: tuple[Rollout, ...]

  @classmethod
  def start(cls, prompt: Tokens, prefixes: Sequence[Tokens]) -> "Group":
    """A group yet to be sampled, with a row for each forced prefix (which may be empty)."""
    return cls(np.asarray(prompt, np.int32), tuple(map(Rollout.given, prefixes)))

  def shared_length(self) -> int:
    """How many tokens are computed once for all rows: the prompt and any common given prefix.

    The last of them is left to the rows, since its hidden state predicts their first token.
    """
    shortest = min(len(row.tokens) for row in self.rollouts)
    tokens = np.stack([row.tokens[:shortest] for row in self.rollouts])
    sampled = np.stack([row.sampled[:shortest] for row in self.rollouts])
    common = ((tokens == tokens[0]) & ~sampled).all(0)
    return len(self.prompt) + int(np.cumprod(common).sum()) - 1

  def own_length(self) -> int:
    """The most tokens that a row has after the shared ones and the one that starts it."""
    longest = max(len(row.tokens) for row in self.rollouts)
    return len(self.prompt) + longest - self.shared_length() - 1


@flax.struct.dataclass
class Batch:
  """Groups as right-padded arrays. Masks come from the sources, never from token values."""

  shared_tokens: Any  # [P, 1, S]
  shared_source: Any  # [P, 1, S]
  tokens: Any  # [P, G, 1 + T]; the first of a row is an input only
  source: Any  # [P, G, 1 + T]
  logprobs: Any  # [P, G, 1 + T], as sampled


def bucket(size: int, smallest: int = _SHORTEST_BUCKET) -> int:
  """`size` rounded up along 16, 32, 48, 64, 96, 128, 192, ..., so that few shapes are compiled."""
  units = max(1, -(-size // smallest))
  step = 1 << max(0, (units - 1).bit_length() - 2)
  return -(-units // step) * step * smallest


def pack(groups: Sequence[Group], count: int, rows: int, shared: int, own: int) -> Batch:
  """`groups` padded to P = `count`, G = `rows`, S = `shared` and T = `own`."""
  once, each = (count, 1, shared), (count, rows, 1 + own)
  batch = Batch(
    np.zeros(once, np.int32),
    np.zeros(once, np.int8),
    np.zeros(each, np.int32),
    np.zeros(each, np.int8),
    np.zeros(each, np.float32),
  )
  for p, group in enumerate(groups):
    cut, prompt = group.shared_length(), Rollout.given(group.prompt, Source.PROMPT)
    for g, rollout in enumerate(group.rollouts):
      whole = prompt.then(rollout)
      length = len(whole.tokens) - cut
      batch.tokens[p, g, :length] = whole.tokens[cut:]
      batch.source[p, g, :length] = whole.source[cut:]
      batch.logprobs[p, g, :length] = whole.logprobs[cut:]
    batch.shared_tokens[p, 0, :cut] = whole.tokens[:cut]
    batch.shared_source[p, 0, :cut] = whole.source[:cut]
  return batch
