"""The step that `make bench-accelerator` times: Qwen2.5-1.5B's shape, with long-tailed lengths."""

import dataclasses
from typing import Any

import numpy as np

from rl4reason.models.hub import HF_CONFIGS

_SHAPE = HF_CONFIGS["Qwen/Qwen2.5-1.5B"]
_SMALL = {"vocab_size": 1024, "hidden_size": 192, "intermediate_size": 512}
_SMALL |= {"num_hidden_layers": 2, "num_attention_heads": 6}
_QWEN3 = _SHAPE | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "head_dim": 128}
_QWEN3 |= {"hidden_size": 1024, "intermediate_size": 3072}
_QWEN3 |= {"num_attention_heads": 16, "num_key_value_heads": 8}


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

  @classmethod
  def long_update(cls, platform: str) -> "Workload":
    """Returns one sequence of 16,384 tokens for Qwen3-0.6B's shape, or for a CPU a shrunken one."""
    small = _QWEN3 | _SMALL | {"num_key_value_heads": 2}
    return cls(small, 1, 1, 16, 496) if platform == "cpu" else cls(_QWEN3, 1, 1, 16, 16_368)

  def lengths(self, seed: int = 0) -> np.ndarray:
    """Returns log-normal lengths [prompts, group], whose median is a quarter of the limit."""
    rng = np.random.default_rng(seed)
    spread = rng.normal(0, 0.7, (self.prompts, 1)) + rng.normal(0, 0.55, (self.prompts, self.group))
    return np.clip(self.new_tokens / 4 * np.exp(spread), 2, self.new_tokens).astype(int)
