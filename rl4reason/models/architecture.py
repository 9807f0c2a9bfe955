"""The hyperparameters of a decoder and its image encoder, and the arithmetic that they cost."""

import dataclasses
from typing import Literal, NamedTuple


@dataclasses.dataclass(frozen=True)
class Rope:
  """Rotary position embeddings (RoFormer, arXiv:2104.09864), with any scaling of the context."""

  theta: float = 10_000.0
  share: float = 1.0  # The leading part of each head that is rotated.
  speeds: tuple[float, ...] = ()  # A factor on each frequency. With zeros there are no positions.
  gain: float = 1.0  # A factor on the rotated features.
  axes: tuple[int, ...] = ()  # Multimodal RoPE: whether time, row or column drives each frequency.


class LayerKind(NamedTuple):
  """How one layer mixes its tokens."""

  is_recurrent: bool = False  # Gated DeltaNet in place of attention.
  is_sliding: bool = False  # Attention reaches only `Architecture.window` tokens back.
  rope: int = 0  # Its index in `Architecture.ropes`.


@dataclasses.dataclass(frozen=True)
class Recurrence:
  """The sizes of a Gated DeltaNet layer (arXiv:2412.06464)."""

  key_heads: int
  value_heads: int
  key_width: int
  value_width: int
  taps: int  # The tokens that its causal convolution reads.

  @property
  def channels(self) -> int:
    """The width of a token's queries, keys and values together."""
    return 2 * self.key_heads * self.key_width + self.value_heads * self.value_width

  @property
  def state_bytes(self) -> int:
    """The size of what one layer remembers of one sequence."""
    matrices = self.value_heads * self.key_width * self.value_width
    return 4 * (matrices + (self.taps - 1) * self.channels)


@dataclasses.dataclass(frozen=True)
class Experts:
  """A mixture of experts, which takes the place of each layer's MLP."""

  count: int
  active: int  # How many of them a token passes through.
  width: int  # The hidden width of each.
  renormalise: bool = True  # Whether the chosen experts' probabilities are scaled to sum to 1.


@dataclasses.dataclass(frozen=True)
class Vision:
  """The hyperparameters of an image encoder."""

  family: Literal["idefics3", "qwen2_5_vl", "qwen3_vl"]
  width: int
  mlp_width: int
  layers: int
  heads: int
  patch: int  # Pixels along a patch's side.
  merge: int  # Patches along a token's side.
  norm_eps: float = 1e-6
  tile: int = 0  # Idefics3 only: pixels along a tile's side.
  frames: int = 0  # Qwen only: how many video frames a patch spans.
  window: int = 0  # Qwen2.5 only: patches along the side of an attention window.
  whole_layers: tuple[int, ...] = ()  # Qwen2.5 only: the layers without windows.
  table: int = 0  # Qwen3 only: entries along a side of the learned position table.
  # Qwen3 only: the layers whose features are added after the decoder's first layers, one to each.
  deep_layers: tuple[int, ...] = ()
  mean: tuple[float, ...] = (0.5, 0.5, 0.5)  # Subtracted from RGB values that run from 0 to 1.
  spread: tuple[float, ...] = (0.5, 0.5, 0.5)  # The standard deviation that then divides them.


@dataclasses.dataclass(frozen=True)
class Architecture:
  """The hyperparameters of a decoder. Model families differ only in these fields."""

  vocab_size: int
  width: int
  mlp_width: int  # With `experts`, that of a shared expert, or 0 if there is none.
  layers: int
  heads: int
  kv_heads: int
  head_width: int
  context: int
  family: str = "llama"  # Its model_type, which gives the names of its weights.
  kinds: tuple[LayerKind, ...] = (LayerKind(),)  # They repeat through the layers.
  ropes: tuple[Rope, ...] = (Rope(),)
  window: int | None = None  # The tokens that a sliding layer's query sees, with its own.
  recurrence: Recurrence | None = None
  experts: Experts | None = None
  norm_eps: float = 1e-6
  norms: Literal["before", "after", "both"] = "before"  # Where they stand around each sublayer.
  norm_offset: float = 0.0  # A norm's scale is this plus its weight.
  qk_norm: Literal["each_head", "all_heads"] | None = None
  gated_attention: bool = False  # The query projection also gives a gate on attention's output.
  activation: Literal["silu", "gelu"] = "silu"
  tied_head: bool = False
  qkv_bias: bool = False
  out_bias: bool = False
  mlp_bias: bool = False
  fused_qkv: bool = False  # One matrix holds all three, and so shares one LoRA adapter.
  fused_gate_up: bool = False
  embedding_scale: float = 1.0
  query_scale: float = 1.0  # On top of the usual 1 / sqrt(head_width).
  residual_scale: float = 1.0
  logit_scale: float = 1.0
  vision: Vision | None = None
  known_tokens: int | None = None  # Ids from this one up only pad the vocabulary. None if none do.

  def kind(self, layer: int) -> LayerKind:
    """Returns the kind of the layer with this index."""
    return self.kinds[layer % len(self.kinds)]

  @property
  def period(self) -> int:
    """The length of the shortest run of layers whose shapes of weights repeat through the model."""
    if not self.recurrence:
      return 1
    found = [self.kind(i).is_recurrent for i in range(self.layers)]
    return next(n for n in range(1, self.layers + 1) if found == found[:n] * (self.layers // n))

  @property
  def attention_layers(self) -> int:
    """The number of layers that keep keys and values."""
    if not self.recurrence:
      return self.layers
    return sum(not self.kind(i).is_recurrent for i in range(self.layers))

  @property
  def state_bytes(self) -> int:
    """The size of what all the recurrent layers remember of one sequence."""
    each = self.recurrence.state_bytes if self.recurrence else 0
    return each * (self.layers - self.attention_layers)

  @property
  def expert_weights(self) -> int:
    """The number of parameters in all the experts of one layer."""
    return 3 * self.experts.count * self.experts.width * self.width if self.experts else 0

  @property
  def has_position_axes(self) -> bool:
    """Whether a position is a time, a row and a column."""
    return bool(self.ropes[0].axes)

  @property
  def input_width(self) -> int:
    """The width of an embedding, with the features that an image adds to later layers."""
    return self.width * (1 + len(self.vision.deep_layers if self.vision else ()))


def layer_weights(arch: Architecture) -> int:
  """Returns the number of parameters in the layers' matrices that one token passes through."""
  heads = ((2 + arch.gated_attention) * arch.heads + 2 * arch.kv_heads) * arch.head_width
  rows = arch.attention_layers * heads + arch.layers * 3 * arch.mlp_width
  if x := arch.recurrence:
    each = x.channels + 2 * x.value_heads * (x.value_width + 1)
    rows += (arch.layers - arch.attention_layers) * each
  if experts := arch.experts:
    rows += arch.layers * (experts.count + 3 * experts.active * experts.width)
  return arch.width * rows


def forward_flops(arch: Architecture, tokens: int, seen: int, predicted: int) -> float:
  """Returns the FLOPs of a forward pass.

  Args:
    arch: the decoder's architecture.
    tokens: how many tokens pass through the layers.
    seen: how many keys those tokens attend to, summed over the tokens.
    predicted: how many tokens have their logits computed.
  """
  attention = 2 * arch.attention_layers * arch.heads * arch.head_width
  if arch.window:  # A sliding layer sees at most its window.
    sliding = sum(arch.kind(i).is_sliding for i in range(arch.layers)) / arch.attention_layers
    seen -= int(sliding * max(0, seen - tokens * arch.window))
  head = arch.vocab_size * arch.width
  return 2.0 * (tokens * layer_weights(arch) + seen * attention + predicted * head)


def tokens_worth(arch: Architecture, flops: float) -> int:
  """Returns the smallest power of two of tokens whose forward pass takes more than `flops`."""
  return 1 << int(flops / forward_flops(arch, 1, 0, 1)).bit_length()
