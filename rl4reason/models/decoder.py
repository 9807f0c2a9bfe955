"""The transformer decoder that every text family uses, for both sampling and training.

Axis letters are those of `devices/arrays.py`. Activations are [B, G, T, D], with G = 1 for packs.

Variable collections:
  params         the weights; those of the layers are stacked along a leading axis L. If the
                 layers differ in their shapes, runs of `Architecture.period` are stacked
  lora           optional LoRA adapters (see `layers.Linear`)
  frozen         optional weights that are not trained: those of an image encoder
  steering       optional `layers/vector` [L, D], added to the output of each layer's attention
  intermediates  if mutable, receives the residual stream after attention as `layers/residual`
                 [L, B, G, T, D] and, except for packs, the attention weights as
                 `layers/attention` [L, B, G, K x R, T, S]
"""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from rl4reason.devices.arrays import Array
from rl4reason.devices.mesh import Tree, constrain
from rl4reason.models.architecture import Architecture
from rl4reason.models.attention.blocks import SAVED, Window
from rl4reason.models.attention.cached import Cache, Pair, attend, within
from rl4reason.models.attention.paged import PagedView, attend_paged
from rl4reason.models.attention.prefix_tree import PrefixTreeMask, attend_packed
from rl4reason.models.layers.basic import PROJECTED, Linear, RMSNorm
from rl4reason.models.layers.delta_net import DeltaNet
from rl4reason.models.layers.experts import ROUTING, Mixture
from rl4reason.models.layers.rotary import rotary_tables, rotate
from rl4reason.models.precision import dtype_as, round_weight

Variables = dict[str, Any]
# What new tokens attend to: a mask for each dense cache, a pack's prefix tree, or pages of a pool.
View = list[Array] | PrefixTreeMask | PagedView

_INWARD = "heads", "embed"


class Block(nn.Module):
  """One layer: attention or a recurrence, followed by a gated MLP or a mixture of them."""

  arch: Architecture
  lora_scale: float
  dtype: str = "float32"  # That of the matrix products. The residual stream is float32.
  is_recurrent: bool = False

  @nn.compact
  def __call__(
    self, x: jax.Array, past: list[Pair], view: View, rotary: Pair, is_sliding: Any = False
  ) -> tuple[jax.Array, Any]:
    """Runs the layer on new tokens.

    Args:
      x: the residual stream [B, G, T, D].
      past: this layer's keys and values in each cache of earlier tokens, [B, G or 1, K, S, H]. With
        a `PagedView`, the one entry is the layer's pool.
      view: for dense caches, a mask [B, G, T or 1, S] of each one and then of the new tokens.
      rotary: the cosines and sines [B, G, T, pairs] of the tokens' positions.
      is_sliding: a scalar, true if attention keeps to the architecture's window.

    Returns:
      The residual stream [B, G, T, D], and the new keys and values [B, G, K, T, H]. With a
      `PagedView`, the updated pool is returned in place of those.
    """
    h = self._enter("attention", x)
    if self.is_recurrent:
      y, kv = DeltaNet(self.arch, self.lora_scale, name="delta")(h, past, view)
    else:
      window = Window(is_sliding, self.arch.window) if self.arch.window else None
      y, kv = self._attention(h, past, view, rotary, window)
    x += self._leave("attention", y)
    if self.has_variable("steering", "vector"):
      x += self.get_variable("steering", "vector").astype(x.dtype)
    if self.is_mutable_collection("intermediates"):
      self.put_variable("intermediates", "residual", x)
    x += self._leave("mlp", self._mlp(self._enter("mlp", x)))
    return constrain(x, "batch"), kv

  @nn.nowrap
  def _norm(self, name: str, x: jax.Array) -> jax.Array:
    return RMSNorm(self.arch.norm_eps, self.dtype, self.arch.norm_offset, name=name)(x)

  @nn.nowrap
  def _linear(self, name: str, x: jax.Array, features: int, axes: Any, bias: bool) -> jax.Array:
    return Linear(features, axes, bias, self.lora_scale, name=name)(x)

  @nn.nowrap
  def _enter(self, sublayer: str, x: jax.Array) -> jax.Array:
    return x.astype(self.dtype) if self.arch.norms == "after" else self._norm(f"{sublayer}_norm", x)

  @nn.nowrap
  def _leave(self, sublayer: str, y: jax.Array) -> jax.Array:
    y = y if self.arch.norms == "before" else self._norm(f"{sublayer}_out_norm", y)
    return y.astype(jnp.float32) * self.arch.residual_scale

  @nn.nowrap
  def _attention(
    self, h: jax.Array, past: list[Pair], view: View, rotary: Pair, window: Window | None
  ) -> tuple[jax.Array, Pair]:
    arch, (groups, rows, length, _) = self.arch, h.shape
    counts = {"q": arch.heads * (1 + arch.gated_attention), "k": arch.kv_heads, "v": arch.kv_heads}
    widths, settings = [x * arch.head_width for x in counts.values()], (_INWARD, arch.qkv_bias)
    if arch.fused_qkv:
      q, k, v = jnp.split(self._linear("qkv", h, sum(widths), *settings), np.cumsum(widths[:2]), -1)
    else:
      q, k, v = (
        self._linear(name, h, x, *settings) for name, x in zip(counts, widths, strict=True)
      )
    if arch.qk_norm == "all_heads":
      q, k = self._norm("q_norm", q), self._norm("k_norm", k)
    q, k, v = (
      constrain(y.reshape(groups, rows, length, count, -1), "batch", None, None, "heads")
      for y, count in ((q, arch.heads), (k, arch.kv_heads), (v, arch.kv_heads))
    )
    q, gate = jnp.split(q, [arch.head_width], -1)
    if arch.qk_norm == "each_head":
      q, k = self._norm("q_norm", q), self._norm("k_norm", k)
    q = rotate(q, rotary, arch.query_scale).reshape(*k.shape[:4], -1, arch.head_width)
    kv = rotate(k, rotary).swapaxes(2, 3), v.swapaxes(2, 3)
    attended, kv = self._attend(q.swapaxes(2, 3), past, kv, view, window)
    attended = attended.swapaxes(2, 3).reshape(groups, rows, length, -1)
    if arch.gated_attention:
      attended *= nn.sigmoid(gate.astype(jnp.float32)).astype(h.dtype).reshape(attended.shape)
    return self._linear("out", attended, arch.width, ("embed", "heads"), arch.out_bias), kv

  @nn.nowrap
  def _attend(
    self, q: jax.Array, past: list[Pair], kv: Pair, view: View, window: Window | None
  ) -> tuple[jax.Array, Pair]:
    if isinstance(view, PagedView):
      return attend_paged(q, kv, past[0], view, window)
    if isinstance(view, PrefixTreeMask):
      return attend_packed(q[:, 0], kv[0][:, 0], kv[1][:, 0], view, window)[:, None], kv
    attended, weights = attend(q, [*past, kv], within(view, window) if window else view)
    if self.is_mutable_collection("intermediates"):
      by_head = weights.swapaxes(3, 4).reshape(*q.shape[:2], self.arch.heads, q.shape[3], -1)
      self.put_variable("intermediates", "attention", by_head)
    return attended, kv

  @nn.nowrap
  def _mlp(self, h: jax.Array) -> jax.Array:
    arch, settings = self.arch, (("mlp", "embed"), self.arch.mlp_bias)
    if arch.experts and not arch.mlp_width:
      return Mixture(arch.experts, name="experts")(h)
    if arch.fused_gate_up:
      gate, up = jnp.split(self._linear("gate_up", h, 2 * arch.mlp_width, *settings), 2, -1)
    else:
      gate, up = (self._linear(name, h, arch.mlp_width, *settings) for name in ("gate", "up"))
    hidden = getattr(nn, arch.activation)(gate.astype(jnp.float32)) * up
    hidden = constrain(hidden.astype(h.dtype), "batch", None, None, "mlp")
    y = self._linear("down", hidden, arch.width, ("embed", "mlp"), arch.mlp_bias)
    if not arch.experts:
      return y
    opening: Any = self.param("shared_gate", nn.initializers.normal(0.02), (1, arch.width))
    share = nn.sigmoid((h.astype(jnp.float32) * round_weight(opening[0], h.dtype)).sum(-1))
    return Mixture(arch.experts, name="experts")(h) + share[..., None] * y


class _Period(nn.Module):
  """The layers whose shapes repeat through the model, as the body of a scan. Most have one."""

  arch: Architecture
  lora_scale: float
  dtype: str
  policy: Any  # What each of several layers saves for the backward pass.

  @nn.compact
  def __call__(
    self, x: jax.Array, past: list[Pair], number: jax.Array, view: View, tables: Any, deep: Any
  ) -> tuple[jax.Array, Any]:
    """Runs period `number`, given each RoPE's `tables` and the `deep` image features."""
    arch, period = self.arch, self.arch.period
    for place in range(period):
      layer, settings = number * period + place, (arch, self.lora_scale, self.dtype)
      if period == 1:
        nn.share_scope(self, block := Block(*settings, arch.kinds[0].is_recurrent))
      else:
        remat = nn.remat(Block, policy=self.policy)
        block = remat(*settings, arch.kind(place).is_recurrent, name=block_name(place))
      _, is_sliding, rope = jnp.array(arch.kinds, int)[layer % len(arch.kinds)]
      rotary = jax.tree.map(lambda *x, i=rope: jnp.stack(x)[i] if x[1:] else x[0], *tables)
      x, kv = block(x, past, view, rotary, is_sliding > 0)
      x = with_deep_features(x, deep, layer)
    return x, (None, None) if arch.recurrence else kv


def block_name(place: int) -> str:
  """Returns the key of a layer's variables, within a period of several layers."""
  return f"block_{place}"


def with_deep_features(x: jax.Array, deep: jax.Array, layer: Any) -> jax.Array:
  """Adds to a layer's output [..., D] its part of `deep` [..., first layers x D], if it has one."""
  if not (count := deep.shape[-1] // x.shape[-1]):
    return x
  own = jax.lax.dynamic_slice_in_dim(deep, layer * x.shape[-1], x.shape[-1], -1)
  return x + jnp.where(layer < count, own, 0)


class Decoder(nn.Module):
  """Maps embeddings to hidden states. Matrix products take `dtype`, whatever the weights' own."""

  arch: Architecture
  dtype: str = "float32"
  remat: bool = False
  lora_scale: float = 1.0

  def setup(self) -> None:
    arch = self.arch
    init = nn.with_partitioning(nn.initializers.normal(0.02), ("vocab", "embed"))
    self.embedding: Any = self.param("embedding", init, (arch.vocab_size, arch.width))
    if not arch.tied_head:
      self.untied_head: Any = self.param("head", init, (arch.vocab_size, arch.width))
    self.final_norm = RMSNorm(arch.norm_eps, self.dtype, arch.norm_offset, arch.logit_scale)
    # Even without `remat`, only matmul and attention outputs are saved for the backward pass:
    # the rest is quicker to recompute than to store.
    save_matmuls = jax.checkpoint_policies.save_only_these_names(PROJECTED, SAVED)
    policy = None if self.remat else save_matmuls
    self.layers = nn.scan(
      nn.remat(_Period, prevent_cse=False, policy=policy) if arch.period == 1 else _Period,
      variable_axes={"params": 0, "lora": 0, "steering": 0, "intermediates": 0, ROUTING: 0},
      split_rngs={"params": True},
      in_axes=(0, 0, nn.broadcast, nn.broadcast, nn.broadcast),
      length=arch.layers // arch.period,
      metadata_params={nn.PARTITION_NAME: None},
      check_constancy_invariants=False,  # The check would trace every block twice.
    )(arch, self.lora_scale, self.dtype, policy)

  def __call__(
    self,
    embeddings: jax.Array,
    positions: Array,
    mask: jax.Array | PrefixTreeMask,
    past: Sequence[Cache] = (),
  ) -> tuple[jax.Array, Cache]:
    """Runs the decoder on new tokens, which attend to all of `past` and causally to each other.

    Args:
      embeddings: [B, G, T, `arch.input_width`].
      positions: [B, G, T], or [B, G, T, A] with `arch.has_position_axes`.
      mask: [B, G, T], false at padding; or the `PrefixTreeMask` of B packs, which have no `past`.
      past: the KV caches of earlier tokens.

    Returns:
      The hidden states [B, G, T, D], and the new tokens' cache, to add to `past` in a later call.
    """
    view: View
    if isinstance(mask, PrefixTreeMask):
      view, mask = mask, jnp.ones(embeddings.shape[:3], bool)
    else:
      view = [cache.mask[:, :, None] for cache in past]
      view.append(mask[:, :, None] & jnp.tri(mask.shape[-1], dtype=bool))
    x, deep = jnp.split(constrain(embeddings.astype(jnp.float32), "batch"), [self.arch.width], -1)
    numbers, tables = jnp.arange(self.arch.layers // self.arch.period), self.rotary(positions)
    past_kv: list[Any] = [(cache.keys, cache.values) for cache in past]
    x, (keys, values) = self.layers(x, past_kv, numbers, view, tables, deep)
    return self.normalise(x), Cache(keys, values, mask)

  @nn.nowrap
  def block(self, layer: int) -> Block:
    """Returns an unbound layer, for a caller that runs the layers itself and then `normalise`."""
    is_recurrent = self.arch.kind(layer).is_recurrent
    return Block(self.arch, self.lora_scale, self.dtype, is_recurrent, parent=None)

  @nn.nowrap
  def rotary(self, positions: Array) -> list[Pair]:
    """Returns the cosines and sines of positions, for each of the architecture's RoPEs."""
    return [rotary_tables(positions, rope, self.arch.head_width) for rope in self.arch.ropes]

  def normalise(self, x: jax.Array) -> jax.Array:
    """Applies the final norm to the last layer's output [..., D]."""
    return self.final_norm(x)

  def embed(self, tokens: jax.Array) -> jax.Array:
    """Returns the float32 embeddings [..., D] of token ids [...], rounded to `dtype`."""
    x = round_weight(self.embedding[tokens], self.dtype).astype(jnp.float32)
    return x * self.arch.embedding_scale

  def head(self) -> jax.Array:
    """Returns the output projection [V, D]. Callers apply it, so that they can do so in chunks."""
    return round_weight(self.embedding if self.arch.tied_head else self.untied_head, self.dtype)

  def text(
    self, tokens: jax.Array, mask: jax.Array | PrefixTreeMask, past: Sequence[Cache] = ()
  ) -> tuple[jax.Array, Cache]:
    """Runs `__call__` on token ids [B, G, T]. Padding does not advance the positions."""
    if isinstance(mask, PrefixTreeMask):
      positions = mask.depths[:, None]
    else:
      positions = sum(c.mask.sum(-1, keepdims=True) for c in past) + jnp.cumsum(mask, -1) - 1
    return self(self.embed(tokens), self.on_every_axis(positions), mask, past)

  @nn.nowrap
  def on_every_axis(self, positions: Array) -> Array:
    """Repeats text positions [...] to [..., A] under multimodal RoPE; otherwise returns them."""
    return jnp.stack([positions] * 3, -1) if self.arch.has_position_axes else positions


def with_routing(decoder: Decoder, variables: Variables, experts: Array) -> Variables:
  """Returns variables under which packs' tokens go to `experts` [B, T, L, active], unless -1."""
  period, by_layer = decoder.arch.period, jnp.moveaxis(experts, 2, 0)[:, :, None]
  own = {block_name(i): {"experts": {"chosen": by_layer[i::period]}} for i in range(period)}
  return variables | {ROUTING: {"layers": own if period > 1 else own[block_name(0)]}}


def head_of(decoder: Decoder, variables: Variables) -> jax.Array:
  """Returns the output projection [V, D] in the decoder's dtype."""
  head: Any = decoder.apply(variables, method=Decoder.head)
  return head


def cast(weights: Tree, dtype: str) -> Tree:
  """Casts `weights` to `dtype`, without copying those that have it. Quantised codes stay."""
  return jax.tree.map(
    lambda x: x if x.dtype == dtype_as(x, dtype) else round_weight(x, dtype), weights
  )
