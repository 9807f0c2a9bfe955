"""The one decoder: every text family, for sampling and for training.

Activations are [P, G, T, D]: groups, rows of a group, time, width. Variable collections:
  params         the weights; those of the layers are stacked along a leading axis
  lora           optional low-rank deltas (see `layers.Linear`)
  steering       optional `layers/vector` [L, D], added to each layer's output
  intermediates  if mutable, receives `layers/attention` [L, P, G, heads, T, keys]
"""

import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from rl4reason.models.architecture import Architecture
from rl4reason.models.attention import Cache, attend
from rl4reason.models.layers import Linear, RMSNorm, rotary_tables, rotate
from rl4reason.runtime.mesh import Tree, constrain

Variables = dict[str, Any]
_Pair = tuple[jax.Array, jax.Array]


class Block(nn.Module):
  """Pre-norm attention and a gated MLP. Returns its output and the new keys and values."""

  arch: Architecture
  lora_scale: float

  @nn.compact
  def __call__(
    self, x: jax.Array, past: list[_Pair], masks: list[jax.Array], rotary: _Pair
  ) -> tuple[jax.Array, _Pair]:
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
    mixed, weights = attend(q.swapaxes(2, 3), [*past, new], masks)
    if self.is_mutable_collection("intermediates"):
      by_head = weights.swapaxes(3, 4).reshape(groups, rows, arch.heads, time, -1)
      self.put_variable("intermediates", "attention", by_head)
    mixed = mixed.swapaxes(2, 3).reshape(groups, rows, time, -1)
    x += linear(arch.width, ("embed", "heads"), arch.out_bias, name="out")(mixed)

    h = norm(name="mlp_norm")(x)
    gate = linear(arch.mlp_width, ("mlp", "embed"), arch.mlp_bias, name="gate")(h)
    up = linear(arch.mlp_width, ("mlp", "embed"), arch.mlp_bias, name="up")(h)
    h = constrain(nn.silu(gate) * up, "batch", None, None, "mlp")
    x += linear(arch.width, ("embed", "mlp"), arch.mlp_bias, name="down")(h)

    if self.has_variable("steering", "vector"):
      x += self.get_variable("steering", "vector").astype(x.dtype)
    return constrain(x, "batch"), new


class Decoder(nn.Module):
  """Embeddings in, hidden states out. Computes in `dtype`, whatever the weights are stored in."""

  arch: Architecture
  dtype: str = "float32"
  remat: bool = False
  lora_scale: float = 1.0
  unrolled: bool = False  # See `unroll`.

  def setup(self) -> None:
    arch = self.arch
    init = nn.with_partitioning(nn.initializers.normal(0.02), ("vocab", "embed"))
    self.embedding: Any = self.param("embedding", init, (arch.vocab_size, arch.width))
    if not arch.tied_head:
      self.untied_head: Any = self.param("head", init, (arch.vocab_size, arch.width))
    self.final_norm = RMSNorm(arch.norm_eps)
    if self.unrolled:
      self.layer = [Block(arch, self.lora_scale) for _ in range(arch.layers)]
      return
    # Even without `remat`, only products are kept: the rest is quicker to redo than to store.
    keep = None if self.remat else jax.checkpoint_policies.dots_saveable
    self.layers = nn.scan(
      nn.remat(Block, prevent_cse=False, policy=keep),
      variable_axes={"params": 0, "lora": 0, "steering": 0, "intermediates": 0},
      split_rngs={"params": True},
      in_axes=(0, nn.broadcast, nn.broadcast),
      length=arch.layers,
      metadata_params={nn.PARTITION_NAME: None},
      check_constancy_invariants=False,  # The check would trace every block twice.
    )(arch, self.lora_scale)

  def __call__(
    self, embeddings: jax.Array, positions: jax.Array, mask: jax.Array, past: Sequence[Cache] = ()
  ) -> tuple[jax.Array, Cache]:
    """Runs new tokens, which see all of `past` and, causally, each other.

    Args:
      embeddings: [P, G, T, D].
      positions: [P, G, T], or [P, G, T, axes] with `arch.rope_sections`.
      mask: [P, G, T], false at padding.
      past: caches of earlier tokens.

    Returns:
      Hidden states [P, G, T, D], and the new tokens' cache. A later turn adds that to `past`.
    """
    causal = jnp.tri(mask.shape[-1], dtype=bool)
    masks = [cache.mask[:, :, None] for cache in past] + [mask[:, :, None] & causal]
    x = constrain(embeddings.astype(self.dtype), "batch")
    rotary = rotary_tables(positions, self.arch)
    keys: Any = []
    values: Any = []
    if self.unrolled:
      for i, block in enumerate(self.layer):
        x, (k, v) = block(x, [(cache.keys[i], cache.values[i]) for cache in past], masks, rotary)
        keys.append(k)
        values.append(v)
    else:
      x, (keys, values) = self.layers(
        x, [(cache.keys, cache.values) for cache in past], masks, rotary
      )
    return self.final_norm(x), Cache(keys, values, mask)

  def embed(self, tokens: jax.Array) -> jax.Array:
    return self.embedding[tokens].astype(self.dtype)

  def head(self) -> jax.Array:
    """The vocabulary projection [V, D], left to the caller so that it can be chunked."""
    return (self.embedding if self.arch.tied_head else self.untied_head).astype(self.dtype)

  def text(
    self, tokens: jax.Array, mask: jax.Array, past: Sequence[Cache] = ()
  ) -> tuple[jax.Array, Cache]:
    """`__call__` on token ids [P, G, T]. Positions count real tokens, so padding moves nothing."""
    seen = sum(cache.mask.sum(-1, keepdims=True) for cache in past)
    positions = seen + jnp.cumsum(mask, -1) - 1
    if sections := self.arch.rope_sections:
      positions = jnp.stack([positions] * len(sections), -1)
    return self(self.embed(tokens), positions, mask, past)


def read(
  decoder: Decoder,
  variables: Variables,
  tokens: jax.Array,
  mask: jax.Array,
  past: Sequence[Cache] = (),
) -> tuple[jax.Array, Cache]:
  """`Decoder.text` as a function of the variables."""
  outputs: Any = decoder.apply(variables, tokens, mask, past, method=Decoder.text)
  return outputs


def head_of(decoder: Decoder, variables: Variables) -> jax.Array:
  """`Decoder.head` as a function of the variables."""
  head: Any = decoder.apply(variables, method=Decoder.head)
  return head


def unroll(decoder: Decoder, variables: Variables) -> tuple[Decoder, Variables]:
  """The same model with an array for each layer, in the dtype of computation.

  A scan compiles quickly, but copies every layer's weights and cache out of their stacks. That is
  nothing beside a long sequence, and most of the cost of a single token.
  """
  unrolled = {}
  for name, collection in variables.items():
    outside = {key: tree for key, tree in collection.items() if key != "layers"}
    layers = _split_layers(collection["layers"], decoder.dtype)
    unrolled[name] = cast(outside, decoder.dtype) | {f"layer_{i}": x for i, x in enumerate(layers)}
  return decoder.clone(unrolled=True), unrolled


def cast(weights: Tree, dtype: str) -> Tree:
  """`weights` in `dtype`; those already in it are not copied."""
  return jax.tree.map(lambda x: x if x.dtype == dtype else x.astype(dtype), weights)


@functools.partial(jax.jit, static_argnums=1)
def _split_layers(stacked: Tree, dtype: str) -> list[Tree]:
  leaves, structure = jax.tree.flatten(cast(stacked, dtype))
  layers = zip(*map(jnp.unstack, leaves), strict=True)
  return [jax.tree.unflatten(structure, layer) for layer in layers]
