"""Rollouts: token sequences in which every token knows where it came from."""

import dataclasses
import enum
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rl4reason.data.example import Example, Turn
from rl4reason.data.images import Picture
from rl4reason.models.tokenizer import Tokenizer
from rl4reason.rollouts.config import SamplingConfig
from rl4reason.rollouts.responses import Ending, Finish, Response

Tokens = Sequence[int] | np.ndarray

_ARRAYS = ("tokens", "source", "logprobs", "entropy")


class TokenSource(enum.IntEnum):
  """Where a token came from. Loss masks are derived from this, never from token values."""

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
  images: Mapping[int, Picture] = dataclasses.field(default_factory=dict)  # See `image_tokens`.
  turns: tuple[Turn, ...] = ()  # Those that were answered.
  turn_start: int = 0  # Of the one after them.
  environment: Any = None
  prefill: str = ""  # The example's own, with which the prompt ends.
  # Where an agent rewrote its history. Each of these starts a branch, which sees no earlier token.
  breaks: tuple[int, ...] = ()
  ending: Ending = dataclasses.field(default_factory=Ending)
  # [T, L, active]: the experts of the sampler's step that gave each token, or -1 if there was none.
  experts: np.ndarray | None = None

  @classmethod
  def given(cls, tokens: Tokens = (), source: TokenSource = TokenSource.EXPERT) -> "Rollout":
    """Returns a rollout of tokens that the policy did not choose."""
    zeros = np.zeros(len(tokens), np.float32)
    return cls(np.asarray(tokens, np.int64), np.full(len(tokens), source, np.int8), zeros, zeros)

  def then(self, more: "Rollout") -> "Rollout":
    """Returns this rollout with `more` appended. Ids are never tokenised again."""
    arrays: Any = {x: np.concatenate([getattr(self, x), getattr(more, x)]) for x in _ARRAYS}
    if (known := more.experts if self.experts is None else self.experts) is not None:
      arrays["experts"] = np.concatenate([x._experts_like(known) for x in (self, more)])
    return dataclasses.replace(
      self,
      **arrays,
      finish=more.finish,
      images={**self.images, **more.images},
      turns=self.turns + more.turns,
      breaks=(*self.breaks, *(len(self.tokens) + x for x in more.breaks)),
    )

  def without_first(self, count: int) -> "Rollout":
    """Returns this rollout without its first `count` tokens, which its group's prompt holds."""
    return dataclasses.replace(
      self,
      **self._sliced(slice(count, None)),
      turn_start=max(0, self.turn_start - count),
      breaks=tuple(x - count for x in self.breaks),
    )

  def cut(self, length: int) -> "Rollout":
    """Returns this rollout as a limit of `length` tokens would have left it."""
    if len(self.tokens) <= length:
      return self
    return dataclasses.replace(self, **self._sliced(slice(length)), finish="length")

  def _sliced(self, part: slice) -> dict[str, Any]:
    arrays = {name: getattr(self, name) for name in (*_ARRAYS, "experts")}
    return {name: x[part] for name, x in arrays.items() if x is not None}

  def _experts_like(self, other: np.ndarray) -> np.ndarray:
    unknown = len(self.tokens), *other.shape[1:]
    return np.full(unknown, -1, other.dtype) if self.experts is None else self.experts

  @property
  def sampled(self) -> np.ndarray:
    """Whether the policy chose each token [T]."""
    return self.source == TokenSource.POLICY


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
  """One prompt with its G rollouts, and what they were sampled from.

  Where an environment or an agent began the rollouts differently, `prompt` is what they have in
  common, and each rollout starts with the rest of its own.
  """

  prompt: np.ndarray  # Its token ids.
  rollouts: tuple[Rollout, ...]
  # Tokens that the task puts at fixed places after the prompt, in every row that gets that far.
  # The policy chooses where it holds -1, and past its end.
  script: Tokens = ()
  images: Mapping[int, Picture] = dataclasses.field(default_factory=dict)  # The prompt's.
  partner: Any = None  # Answers the model's turns, and sets the prompt; see `plays.Partner`.
  example: Example | None = None
  responses: Sequence[Response] = ()  # Each rollout as text, once it is finished.
  tokenizer: Tokenizer | None = dataclasses.field(default=None, repr=False)
  sampling: SamplingConfig = dataclasses.field(default_factory=SamplingConfig)
  version: str | None = None  # The `Model.version` of the weights that sampled it.

  @classmethod
  def start(
    cls, prompt: Tokens, prefixes: Sequence[Tokens | Rollout], script: Tokens = ()
  ) -> "Group":
    """Returns a group yet to be sampled, with a row for each prefix, which may be empty."""
    rows = (x if isinstance(x, Rollout) else Rollout.given(x) for x in prefixes)
    return cls(np.asarray(prompt, np.int64), tuple(rows), script)

  def with_prompts(self) -> list[Rollout]:
    """Returns each rollout with the prompt's tokens in front of it."""
    prompt = dataclasses.replace(Rollout.given(self.prompt, TokenSource.PROMPT), images=self.images)
    return list(map(prompt.then, self.rollouts))


def images_in(groups: Iterable[Group]) -> dict[int, Picture]:
  """Returns the images of the groups' prompts and replies, by key."""
  held = (x for group in groups for x in (group.images, *(row.images for row in group.rollouts)))
  return {key: image for images in held for key, image in images.items()}
