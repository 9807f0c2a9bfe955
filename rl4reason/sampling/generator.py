"""The interface that evaluation samples through. `LocalGenerator` and `ServerGenerator` have it."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Annotated, Protocol

from rl4reason.data.example import Example
from rl4reason.runtime.settings import Count, Natural, NonNegative, Rule, Share
from rl4reason.sampling.responses import Response


@dataclasses.dataclass(slots=True)
class SamplingConfig:
  max_new_tokens: Count = 256  # Sampled tokens of a row; a forced prefix is not counted.
  temperature: NonNegative = 1.0  # 0 is greedy.
  top_k: Natural = 0
  top_p: Share = 1.0
  stop: Sequence[Annotated[str, Rule("not empty", bool)]] = ()
  ignore_stop_tokens: bool = False  # For benchmarks that need rows of a fixed length.
  max_rows: Count = 128  # Rows decoded at once on a data shard. Affects memory and speed only.
  max_turn_tokens: Count | None = None  # Sampled in one turn. `max_new_tokens` is for all turns.
  max_observation_tokens: Count = 8192  # In all of a row's replies, with their images.


class Generator(Protocol):
  def generate(
    self, examples: Sequence[Example], n: int, seed: int, start: int = 0
  ) -> Iterator[list[Response]]:
    """`n` responses to each example from `start` on, in order, as they are ready.

    The draws depend on the seed and the example's place, not on `start`. A question too long for
    the model gets no responses.
    """
    ...
