"""The transformer decoder that every text family uses, for both sampling and training.

Axis letters are those of `devices/arrays.py`. Activations are [B, G, T, D], with G = 1 for packs.

Variable collections:
  params         the weights; those of the layers are stacked along a leading axis L
  lora           optional LoRA adapters (see `layers.Linear`)
  frozen         optional weights that are not trained: those of an image encoder
  steering       optional `layers/vector` [L, D], added to the output of each layer's attention
  intermediates  if mutable, receives the residual stream after attention as `layers/residual`
                 [L, B, G, T, D] and, except for packs, the attention weights as
                 `layers/attention` [L, B, G, K x R, T, S]
"""

import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from rl4reason.devices.arrays import Array
from rl4reason.devices.mesh import Tree, constrain
from rl4reason.models.architecture import Architecture
from rl4reason.models.attention.blocks import SAVED
from rl4reason.models.attention.cached import Cache, Pair, attend
from rl4reason.models.attention.paged import PagedView, attend_paged
from rl4reason.models.attention.prefix_tree import PrefixTreeMask, attend_packed
from rl4reason.models.layers.basic import PROJECTED, Linear, RMSNorm, rotary_tables, rotate
from rl4reason.models.precision import round_weight

Variables = dict[str, Any]
# What new tokens attend to: a mask for each dense cache, a pack's prefix tree, or pages of a pool.
View = list[Array] | PrefixTreeMask | PagedView


class Block(nn.Module):
  """One transformer layer: pre-norm attention, followed by a pre-norm gated MLP."""

  arch: Architecture
  lora_scale: float
  dtype: str = "float32"  # That of the matrix products. The residual stream is float32.

  @nn.compact
  def __call__(
    self,
    x: jax.Array,
    past: list[Pair],
    view: View,
    rotary: Pair,
  ) -> tuple[jax.Array, Pair]:
    """Runs the layer on new tokens.

    Args:
      x: the residual stream [B, G, T, D].
      past: this layer's keys and values in each cache of earlier tokens, [B, G or 1, K, S, H]. With
        a `PagedView`, the one entry is the layer's pool.
      view: for dense caches, a mask [B, G, T or 1, S] of each one and then of the new tokens.
      rotary: the cosines and sines [B, G, T, H/2] of the tokens' positions.

    Returns:
      The residual stream [B, G, T, D], and the new keys and values [B, G, K, T, H]. With a
      `PagedView`, the updated pool is returned in place of those.
    """
    arch = self.arch
    linear = functools.partial(Linear, lora_scale=self.lora_scale)
    norm = functools.partial(RMSNorm, arch.norm_eps, self.dtype)
    groups, rows, length, _ = x.shape

    def heads(name: str, count: int, inputs: jax.Array) -> jax.Array:
      y = linear(count * arch.head_width, ("heads", "embed"), arch.qkv_bias, name=name)(inputs)
      return constrain(y.reshape(groups, rows, length, count, -1), "batch", None, None, "heads")

    h = norm(name="attention_norm")(x)
    q, k, v = heads("q", arch.heads, h), heads("k", arch.kv_heads, h), heads("v", arch.kv_heads, h)
    if arch.qk_norm:
      q, k = norm(name="q_norm")(q), norm(name="k_norm")(k)
    q = rotate(q, rotary).reshape(groups, rows, length, arch.kv_heads, -1, arch.head_width)
    kv = rotate(k, rotary).swapaxes(2, 3), v.swapaxes(2, 3)
    attended, kv = self._attend(q.swapaxes(2, 3), past, kv, view)
    attended = attended.swapaxes(2, 3).reshape(groups, rows, length, -1)
    x += linear(arch.width, ("embed", "heads"), arch.out_bias, name="out")(attended)
    if self.has_variable("steering", "vector"):
      x += self.get_variable("steering", "vector").astype(x.dtype)
    if self.is_mutable_collection("intermediates"):
      self.put_variable("intermediates", "residual", x)

    h = norm(name="mlp_norm")(x)
    gate = linear(arch.mlp_width, ("mlp", "embed"), arch.mlp_bias, name="gate")(h)
    up = linear(arch.mlp_width, ("mlp", "embed"), arch.mlp_bias, name="up")(h)
    h = constrain((nn.silu(gate.astype(x.dtype)) * up).astype(h.dtype), "batch", None, None, "mlp")
    x += linear(arch.width, ("embed", "mlp"), arch.mlp_bias, name="down")(h)
    return constrain(x, "batch"), kv

  @nn.nowrap
  def _attend(self, q: jax.Array, past: list[Pair], kv: Pair, view: View) -> tuple[jax.Array, Pair]:
    if isinstance(view, PagedView):
      return attend_paged(q, kv, past[0], view)
    if isinstance(view, PrefixTreeMask):
      return attend_packed(q[:, 0], kv[0][:, 0], kv[1][:, 0], view)[:, None], kv
    attended, weights = attend(q, [*past, kv], view)
    if self.is_mutable_collection("intermediates"):
      by_head = weights.swapaxes(3, 4).reshape(*q.shape[:2], self.arch.heads, q.shape[3], -1)
      self.put_variable("intermediates", "attention", by_head)
    return attended, kv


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
    self.final_norm = RMSNorm(arch.norm_eps, self.dtype)
    # Even without `remat`, only matmul and attention outputs are saved for the backward pass:
    # the rest is quicker to recompute than to store.
    save_matmuls = jax.checkpoint_policies.save_only_these_names(PROJECTED, SAVED)
    self.layers = nn.scan(
      nn.remat(Block, prevent_cse=False, policy=None if self.remat else save_matmuls),
      variable_axes={"params": 0, "lora": 0, "steering": 0, "intermediates": 0},
      split_rngs={"params": True},
      in_axes=(0, nn.broadcast, nn.broadcast),
      length=arch.layers,
      metadata_params={nn.PARTITION_NAME: None},
      check_constancy_invariants=False,  # The check would trace every block twice.
    )(arch, self.lora_scale, self.dtype)

  def __call__(
    self,
    embeddings: jax.Array,
    positions: Array,
    mask: jax.Array | PrefixTreeMask,
    past: Sequence[Cache] = (),
  ) -> tuple[jax.Array, Cache]:
    """Runs the decoder on new tokens, which attend to all of `past` and causally to each other.

    Args:
      embeddings: [B, G, T, D].
      positions: [B, G, T], or [B, G, T, A] with `arch.rope_sections`.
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
    x = constrain(embeddings.astype(jnp.float32), "batch")
    rotary = rotary_tables(positions, self.arch)
    past_kv: list[Any] = [(cache.keys, cache.values) for cache in past]
    x, (keys, values) = self.layers(x, past_kv, view, rotary)
    return self.normalise(x), Cache(keys, values, mask)

  @nn.nowrap
  def block(self) -> Block:
    """Returns an unbound layer, for a caller that runs the layers itself and then `normalise`."""
    return Block(self.arch, self.lora_scale, self.dtype, parent=None)

  def normalise(self, x: jax.Array) -> jax.Array:
    """Applies the final norm to the last layer's output [..., D]."""
    return self.final_norm(x)

  def embed(self, tokens: jax.Array) -> jax.Array:
    """Returns the float32 embeddings [..., D] of token ids [...], rounded to `dtype`."""
    return round_weight(self.embedding[tokens], self.dtype).astype(jnp.float32)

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
    sections = self.arch.rope_sections
    return jnp.stack([positions] * len(sections), -1) if sections else positions


def head_of(decoder: Decoder, variables: Variables) -> jax.Array:
  """Returns the output projection [V, D] in the decoder's dtype."""
  head: Any = decoder.apply(variables, method=Decoder.head)
  return head


def cast(weights: Tree, dtype: str) -> Tree:
  """Casts `weights` to `dtype`, without copying the arrays that already have it."""
  return jax.tree.map(lambda x: x if x.dtype == dtype else round_weight(x, dtype), weights)
