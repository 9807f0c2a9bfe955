"""Rollouts: token sequences in which every token knows where it came from."""

import dataclasses
import enum
from collections.abc import Sequence

import numpy as np

from rl4reason.sampling.responses import Finish

Tokens = Sequence[int] | np.ndarray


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
  # Tokens that the task puts at fixed places after the prompt, in every row that gets that far.
  # The policy chooses where it holds -1, and past its end.
  script: Tokens = ()

  @classmethod
  def start(cls, prompt: Tokens, prefixes: Sequence[Tokens], script: Tokens = ()) -> "Group":
    """A group yet to be sampled, with a row for each forced prefix (which may be empty)."""
    return cls(np.asarray(prompt, np.int32), tuple(map(Rollout.given, prefixes)), script)
