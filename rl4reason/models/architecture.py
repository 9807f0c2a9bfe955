"""What tells one model from another."""

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True)
class RopeScaling:
  """Llama 3's stretching of the slow rotary frequencies."""

  factor: float
  low_freq_factor: float
  high_freq_factor: float
  original_max_position_embeddings: int


@dataclasses.dataclass(frozen=True)
class Vision:
  """An image encoder."""

  family: Literal["idefics3", "qwen2_5_vl"]
  width: int
  mlp_width: int
  layers: int
  heads: int
  patch: int  # Pixels along a patch's side.
  merge: int  # Patches along a token's side.
  norm_eps: float = 1e-6
  tile: int = 0  # Idefics3: pixels along a tile's side.
  frames: int = 0  # Qwen: how many frames deep a patch is,
  window: int = 0  # the patches along a window's side,
  whole_layers: tuple[int, ...] = ()  # and the layers that see past their window.
  mean: tuple[float, ...] = (0.5, 0.5, 0.5)  # Of red, green and blue, from 0 to 1.
  spread: tuple[float, ...] = (0.5, 0.5, 0.5)


@dataclasses.dataclass(frozen=True)
class Architecture:
  """Llama, Qwen2 and Qwen3 differ only in these fields."""

  vocab_size: int
  width: int
  mlp_width: int
  layers: int
  heads: int
  kv_heads: int
  head_width: int
  context: int
  norm_eps: float = 1e-6
  rope_theta: float = 10_000.0
  rope_scaling: RopeScaling | None = None
  rope_sections: tuple[int, ...] = ()  # Frequencies given to each axis, if positions have several.
  tied_head: bool = False
  qkv_bias: bool = False
  out_bias: bool = False
  mlp_bias: bool = False
  qk_norm: bool = False
  vision: Vision | None = None
  known_tokens: int | None = None  # The ids from this one up only pad the vocabulary, if any do.
