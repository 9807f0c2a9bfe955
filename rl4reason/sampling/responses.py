"""A rollout as text. Graders import this, so it must not import JAX."""

import dataclasses
from typing import Literal

import numpy as np

Finish = Literal["stop_token", "stop_string", "length"]


@dataclasses.dataclass(frozen=True, eq=False)
class Response:
  """What a reward sees of a rollout."""

  text: str  # The model's whole turn, with any prefill and forced prefix, without the stop token.
  # The ids after the prompt, with the stop token. A server's response has none.
  tokens: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.int32))
  finish: Finish | None = None
