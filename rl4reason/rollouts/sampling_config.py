"""How tokens are drawn, and when a response ends."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

from rl4reason.runtime.defaults import auto, is_auto
from rl4reason.runtime.settings import Count, Natural, NonNegative, Rule, Share

_GROWTH = (1, 4, 16, 32)


@dataclasses.dataclass(slots=True)
class SamplingConfig:
  """The distribution that tokens are drawn from, and the limits on a response."""

  max_new_tokens: Count = 256  # Sampled tokens of a row; a forced prefix is not counted.
  temperature: NonNegative = auto(1.0)  # 0 is greedy, and the default of evolution strategies.
  top_k: Natural = 0
  top_p: Share = 1.0
  stop: Sequence[Annotated[str, Rule("not empty", bool)]] = ()
  ignore_stop_tokens: bool = False  # For benchmarks that need rows of a fixed length.
  max_rows: Count = auto(128)  # Decoded at once on a data shard. Affects memory and speed only.
  max_turn_tokens: Count | None = None  # Sampled in one turn. `max_new_tokens` is for all turns.
  max_observation_tokens: Count = auto(8192)  # In all of a row's replies, with their images.


def evaluation_sampling() -> SamplingConfig:
  """Returns how responses are drawn for pass@k, with settings that nobody has chosen."""
  return SamplingConfig(auto(1024), auto(0.6), auto(0), auto(0.95))


def token_limits(config: SamplingConfig) -> list[int]:
  """Returns the limits to try in turn. One that nobody chose grows while it cuts a response off."""
  first = int(config.max_new_tokens)
  return [first * x for x in _GROWTH] if is_auto(config.max_new_tokens) else [first]
