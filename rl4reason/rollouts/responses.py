"""A rollout as text. Graders import this, so it must not import JAX."""

import dataclasses
from typing import Any, Literal

import numpy as np

from rl4reason.data.example import Turn
from rl4reason.data.images import Message

Finish = Literal["stop_token", "stop_string", "length"]


@dataclasses.dataclass(frozen=True)
class Ending:
  """What an environment or an agent left behind when its rollout ended."""

  opening: Message = ()  # The environment's first message.
  reward: float | None = None  # The environment's own.
  result: str | None = None  # What the agent returned.
  error: str = ""  # What the agent raised in place of that.


@dataclasses.dataclass(frozen=True, eq=False)
class Response:
  """What a reward sees of a rollout."""

  # All that the model wrote, with any prefill and forced prefix, without stop tokens. A line break
  # stands between turns. For an agent, it is what the agent returned.
  text: str
  # The ids after the prompt, with stop tokens and replies; an image's are negative. A server's
  # response has none.
  tokens: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.int32))
  finish: Finish | None = None
  turns: tuple[Turn, ...] = ()  # Of our own sampler. The last has no reply.
  billed: int | None = None  # The tokens that a server says it generated.
  environment: Any = None  # The rollout's own, as the last turn left it.
  prefill: str = ""  # The start of `text` that the prompt supplied.
  # The tokenizer's special tokens, which `text` keeps.
  special_tokens: tuple[str, ...] = dataclasses.field(default=(), repr=False)
  ending: Ending = dataclasses.field(default_factory=Ending, repr=False)
