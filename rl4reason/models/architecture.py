"""The hyperparameters of a decoder and its image encoder, and the arithmetic that they cost."""

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True)
class RopeScaling:
  """Llama 3's RoPE scaling, which lowers the slow frequencies to extend the context."""

  factor: float
  low_freq_factor: float
  high_freq_factor: float
  original_max_position_embeddings: int


@dataclasses.dataclass(frozen=True)
class Vision:
  """The hyperparameters of an image encoder."""

  family: Literal["idefics3", "qwen2_5_vl"]
  width: int
  mlp_width: int
  layers: int
  heads: int
  patch: int  # Pixels along a patch's side.
  merge: int  # Patches along a token's side.
  norm_eps: float = 1e-6
  tile: int = 0  # Idefics3 only: pixels along a tile's side.
  frames: int = 0  # Qwen only: how many video frames a patch spans.
  window: int = 0  # Qwen only: patches along the side of an attention window.
  whole_layers: tuple[int, ...] = ()  # Qwen only: the layers that attend over the whole image.
  mean: tuple[float, ...] = (0.5, 0.5, 0.5)  # Subtracted from RGB values that run from 0 to 1.
  spread: tuple[float, ...] = (0.5, 0.5, 0.5)  # The standard deviation that then divides them.


@dataclasses.dataclass(frozen=True)
class Architecture:
  """The hyperparameters of a decoder. Llama, Qwen2 and Qwen3 differ only in these fields."""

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
  rope_sections: tuple[int, ...] = ()  # Multimodal RoPE: how many frequencies each axis gets.
  tied_head: bool = False
  qkv_bias: bool = False
  out_bias: bool = False
  mlp_bias: bool = False
  qk_norm: bool = False
  vision: Vision | None = None
  known_tokens: int | None = None  # Ids from this one up only pad the vocabulary. None if none do.


def layer_weights(arch: Architecture) -> int:
  """Returns the number of parameters in the weight matrices of all the layers."""
  heads = 2 * (arch.heads + arch.kv_heads) * arch.head_width
  return arch.layers * arch.width * (heads + 3 * arch.mlp_width)


def forward_flops(arch: Architecture, tokens: int, seen: int, predicted: int) -> float:
  """Returns the FLOPs of a forward pass.

  Args:
    arch: the decoder's architecture.
    tokens: how many tokens pass through the layers.
    seen: how many keys those tokens attend to, summed over the tokens.
    predicted: how many tokens have their logits computed.
  """
  attention = 2 * arch.layers * arch.heads * arch.head_width
  head = arch.vocab_size * arch.width
  return 2.0 * (tokens * layer_weights(arch) + seen * attention + predicted * head)


def tokens_worth(arch: Architecture, flops: float) -> int:
  """Returns the smallest power of two of tokens whose forward pass takes more than `flops`."""
  return 1 << int(flops / forward_flops(arch, 1, 0, 1)).bit_length()
