"""The step that `make bench-accelerator` times: Qwen2.5-1.5B's shape, with long-tailed lengths."""

import dataclasses
from typing import Any

import numpy as np

from rl4reason.models.hub import HF_CONFIGS

_SHAPE = HF_CONFIGS["Qwen/Qwen2.5-1.5B"]
_SMALL = {"vocab_size": 1024, "hidden_size": 192, "intermediate_size": 512}
_SMALL |= {"num_hidden_layers": 2, "num_attention_heads": 6}


@dataclasses.dataclass(frozen=True)
class Workload:
  """A GRPO step on random weights, in which each response's length is given."""

  hf_config: dict[str, Any]
  prompts: int
  group: int
  prompt_tokens: int
  new_tokens: int

  @classmethod
  def for_platform(cls, platform: str) -> "Workload":
    """Returns the full workload, or for a CPU a shrunken one."""
    return (
      cls(_SHAPE | _SMALL, 2, 4, 64, 32) if platform == "cpu" else cls(_SHAPE, 16, 8, 256, 1024)
    )

  def lengths(self) -> np.ndarray:
    """Returns log-normal lengths [prompts, group], whose median is a quarter of the limit."""
    rng = np.random.default_rng(0)
    spread = rng.normal(0, 0.7, (self.prompts, 1)) + rng.normal(0, 0.55, (self.prompts, self.group))
    return np.clip(self.new_tokens / 4 * np.exp(spread), 2, self.new_tokens).astype(int)
