"""The one decoder: every text family, for sampling and for training.

Activations are [P, G, T, D]: groups, rows of a group, time, width. A pack is a group of one row.
Variable collections:
  params         the weights; those of the layers are stacked along a leading axis
  lora           optional low-rank deltas (see `layers.Linear`)
  frozen         optional weights that training leaves alone: those of an image encoder
  steering       optional `layers/vector` [L, D], added to the output of each layer's attention
  intermediates  if mutable, receives `layers/residual` [L, P, G, T, D], the stream after attention,
                 and `layers/attention` [L, P, G, heads, T, keys], except for packs
"""

import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from rl4reason.models.architecture import Architecture
from rl4reason.models.attention import Cache, Pair, View, attend
from rl4reason.models.layers import Linear, RMSNorm, rotary_tables, rotate
from rl4reason.models.packed.blocks import SAVED
from rl4reason.models.packed.prefix_tree import PrefixTreeMask, attend_packed
from rl4reason.runtime.mesh import Tree, constrain

Variables = dict[str, Any]


class Block(nn.Module):
  """Pre-norm attention and a gated MLP. Returns its output and the new keys and values.

  Given a `slot`, it writes those there in the last of `past`, and returns all of that instead.
  """

  arch: Architecture
  lora_scale: float

  @nn.compact
  def __call__(
    self,
    x: jax.Array,
    past: list[Pair],
    views: list[View] | PrefixTreeMask,
    rotary: Pair,
    slot: jax.Array | None = None,
  ) -> tuple[jax.Array, Pair]:
    arch = self.arch
    linear = functools.partial(Linear, lora_scale=self.lora_scale)
    norm = functools.partial(RMSNorm, arch.norm_eps)
    groups, rows, time, _ = x.shape

    def heads(name: str, count: int, inputs: jax.Array) -> jax.Array:
      y = linear(count * arch.head_width, ("heads", "embed"), arch.qkv_bias, name=name)(inputs)
      return constrain(y.reshape(groups, rows, time, count, -1), "batch", None, None, "heads")

    h = norm(name="attention_norm")(x)
    q, k, v = heads("q", arch.heads, h), heads("k", arch.kv_heads, h), heads("v", arch.kv_heads, h)
    if arch.qk_norm:
      q, k = norm(name="q_norm")(q), norm(name="k_norm")(k)
    q = rotate(q, rotary).reshape(groups, rows, time, arch.kv_heads, -1, arch.head_width)
    new = rotate(k, rotary).swapaxes(2, 3), v.swapaxes(2, 3)
    if slot is not None:
      put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=slot, axis=-2)
      # Without the barrier, XLA would copy the cache to write it once for each of its readers.
      past, new = past[:-1], jax.lax.optimization_barrier(jax.tree.map(put, past[-1], new))
    mixed = self._attend(q.swapaxes(2, 3), past, new, views)
    mixed = mixed.swapaxes(2, 3).reshape(groups, rows, time, -1)
    x += linear(arch.width, ("embed", "heads"), arch.out_bias, name="out")(mixed)
    if self.has_variable("steering", "vector"):
      x += self.get_variable("steering", "vector").astype(x.dtype)
    if self.is_mutable_collection("intermediates"):
      self.put_variable("intermediates", "residual", x)

    h = norm(name="mlp_norm")(x)
    gate = linear(arch.mlp_width, ("mlp", "embed"), arch.mlp_bias, name="gate")(h)
    up = linear(arch.mlp_width, ("mlp", "embed"), arch.mlp_bias, name="up")(h)
    h = constrain(nn.silu(gate) * up, "batch", None, None, "mlp")
    x += linear(arch.width, ("embed", "mlp"), arch.mlp_bias, name="down")(h)
    return constrain(x, "batch"), new

  @nn.nowrap
  def _attend(
    self, q: jax.Array, past: list[Pair], new: Pair, views: list[View] | PrefixTreeMask
  ) -> jax.Array:
    if isinstance(views, PrefixTreeMask):
      return attend_packed(q[:, 0], new[0][:, 0], new[1][:, 0], views)[:, None]
    mixed, weights = attend(q, [*past, new], views)
    if self.is_mutable_collection("intermediates"):
      by_head = weights.swapaxes(3, 4).reshape(*q.shape[:2], self.arch.heads, q.shape[3], -1)
      self.put_variable("intermediates", "attention", by_head)
    return mixed


class Decoder(nn.Module):
  """Embeddings in, hidden states out. Computes in `dtype`, whatever the weights are stored in."""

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
    self.final_norm = RMSNorm(arch.norm_eps)
    # Even without `remat`, only products are kept: the rest is quicker to redo than to store.
    policies = jax.checkpoint_policies
    products = policies.save_from_both_policies(
      policies.dots_with_no_batch_dims_saveable, policies.save_only_these_names(SAVED)
    )
    self.layers = nn.scan(
      nn.remat(Block, prevent_cse=False, policy=None if self.remat else products),
      variable_axes={"params": 0, "lora": 0, "steering": 0, "intermediates": 0},
      split_rngs={"params": True},
      in_axes=(0, nn.broadcast, nn.broadcast),
      length=arch.layers,
      metadata_params={nn.PARTITION_NAME: None},
      check_constancy_invariants=False,  # The check would trace every block twice.
    )(arch, self.lora_scale)

  def __call__(
    self,
    embeddings: jax.Array,
    positions: jax.Array,
    mask: jax.Array | PrefixTreeMask,
    past: Sequence[Cache] = (),
  ) -> tuple[jax.Array, Cache]:
    """Runs new tokens, which see all of `past` and, causally, each other.

    Args:
      embeddings: [P, G, T, D].
      positions: [P, G, T], or [P, G, T, axes] with `arch.rope_sections`.
      mask: [P, G, T], false at padding; or the layout of P packs, which have no `past`.
      past: caches of earlier tokens.

    Returns:
      Hidden states [P, G, T, D], and the new tokens' cache. A later turn adds that to `past`.
    """
    views: list[View] | PrefixTreeMask
    if isinstance(mask, PrefixTreeMask):
      views, mask = mask, jnp.ones(embeddings.shape[:3], bool)
    else:
      views = [cache.view() for cache in past]
      views.append((mask[:, :, None] & jnp.tri(mask.shape[-1], dtype=bool), None))
    x = constrain(embeddings.astype(self.dtype), "batch")
    rotary = rotary_tables(positions, self.arch)
    stretches = [(cache.keys, cache.values) for cache in past]
    x, (keys, values) = self.layers(x, stretches, views, rotary)
    return self.normalise(x), Cache(keys, values, mask)

  @nn.nowrap
  def block(self) -> Block:
    """One layer, for a caller that runs them in turn. `normalise` follows the last."""
    return Block(self.arch, self.lora_scale, parent=None)

  def normalise(self, x: jax.Array) -> jax.Array:
    return self.final_norm(x)

  def embed(self, tokens: jax.Array) -> jax.Array:
    return self.embedding[tokens].astype(self.dtype)

  def head(self) -> jax.Array:
    """The vocabulary projection [V, D], left to the caller so that it can be chunked."""
    return (self.embedding if self.arch.tied_head else self.untied_head).astype(self.dtype)

  def text(
    self, tokens: jax.Array, mask: jax.Array | PrefixTreeMask, past: Sequence[Cache] = ()
  ) -> tuple[jax.Array, Cache]:
    """`__call__` on token ids [P, G, T]. Positions count real tokens, so padding moves nothing."""
    if isinstance(mask, PrefixTreeMask):
      positions = mask.depths[:, None]
    else:
      positions = sum(c.mask.sum(-1, keepdims=True) for c in past) + jnp.cumsum(mask, -1) - 1
    return self(self.embed(tokens), self.on_every_axis(positions), mask, past)

  @nn.nowrap
  def on_every_axis(self, positions: jax.Array) -> jax.Array:
    """Text has the same position on each axis, where there are several."""
    sections = self.arch.rope_sections
    return jnp.stack([positions] * len(sections), -1) if sections else positions


def forward(
  decoder: Decoder,
  variables: Variables,
  tokens: jax.Array,
  mask: jax.Array | PrefixTreeMask,
  past: Sequence[Cache] = (),
) -> tuple[jax.Array, Cache]:
  """`Decoder.text` as a function of the variables."""
  outputs: Any = decoder.apply(variables, tokens, mask, past, method=Decoder.text)
  return outputs


def head_of(decoder: Decoder, variables: Variables) -> jax.Array:
  """`Decoder.head` as a function of the variables."""
  head: Any = decoder.apply(variables, method=Decoder.head)
  return head


def cast(weights: Tree, dtype: str) -> Tree:
  """`weights` in `dtype`; those already in it are not copied."""
  return jax.tree.map(lambda x: x if x.dtype == dtype else x.astype(dtype), weights)
