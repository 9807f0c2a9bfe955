"""Grouped-query attention over KV caches that the rows of a group may share.

Axis letters are those of `devices/arrays.py`.
"""

import functools
from collections.abc import Sequence

import flax.struct
import jax
import jax.numpy as jnp

from rl4reason.devices.arrays import Array
from rl4reason.models.attention.blocks import MASKED, Window
from rl4reason.models.products import matmul

# Up to this many queries for each key-value head, a CPU computes the scores without a matmul.
_MAX_ELEMENTWISE_QUERIES = 4


Pair = tuple[jax.Array, jax.Array]


@flax.struct.dataclass
class Cache:
  """The keys and values of a span of tokens.

  With G = 1, all the rows of a group share the cache.
  """

  keys: Array  # [L, B, G, K, S, H]
  values: Array  # [L, B, G, K, S, H]
  mask: Array  # [B, G, S], false at padding


def attend(
  queries: jax.Array, caches: Sequence[Pair], masks: Sequence[Array]
) -> tuple[jax.Array, jax.Array]:
  """Attends over several KV caches with one softmax, without joining them or copying them per row.

  All the scores are held in memory at once, so this suits few queries. `packed` handles many.

  Args:
    queries: [B, G, K, T, R, H].
    caches: each cache's keys and values, [B, G or 1, K, S, H].
    masks: each cache's attention mask, [B, G, T or 1, S].

  Returns:
    The output [B, G, K, T, R, H], and the attention weights [B, G, K, T, R, S] for probes, where
    S runs over the keys of all the caches.
  """
  scale = queries.shape[-1] ** -0.5
  scores = [
    jnp.where(
      mask[:, :, None, :, None], _cache_matmul(queries, keys, transpose=True) * scale, MASKED
    )
    for (keys, _), mask in zip(caches, masks, strict=True)
  ]
  max_score = functools.reduce(jnp.maximum, [s.max(-1, keepdims=True) for s in scores])
  weights = [jnp.exp(s - jax.lax.stop_gradient(max_score)) for s in scores]
  total = sum(w.sum(-1, keepdims=True) for w in weights)
  output = sum(
    _cache_matmul(w, values, transpose=False)
    for w, (_, values) in zip(weights, caches, strict=True)
  )
  return jnp.astype(output / total, queries.dtype), jnp.concatenate(weights, -1) / total


def within(masks: Sequence[Array], window: Window) -> list[Array]:
  """Narrows the masks of `attend`, so that each query sees only the last of its keys."""
  narrowed, later = list[Array](), jnp.zeros((), int)
  for mask in reversed(masks):
    ranks = later + jnp.cumsum(mask[..., ::-1], -1)[..., ::-1]
    narrowed.insert(0, mask & (ranks <= window.tokens))
    later = ranks[..., :1]
  return narrowed


def _cache_matmul(x: jax.Array, cached: jax.Array, *, transpose: bool) -> jax.Array:
  """Multiplies each row of `x` by its keys or values.

  Args:
    x: queries [B, G, K, T, R, H], or attention weights [B, G, K, T, R, S].
    cached: keys or values [B, G or 1, K, S, H].
    transpose: true for queries and keys, and false for weights and values.

  Returns:
    Float32 scores [B, G, K, T, R, S], or weighted values [B, G, K, T, R, H].
  """
  groups, entries, heads = cached.shape[:3]
  x = x.reshape(groups, entries, -1, *x.shape[2:]).swapaxes(2, 3)
  lhs = x.reshape(groups, entries, heads, -1, x.shape[-1])
  product = functools.partial(matmul, transpose_b=transpose)

  def elementwise(lhs: jax.Array, cached: jax.Array) -> jax.Array:
    # A CPU's matrix kernels would repack the whole cache for these few rows.
    return (lhs[..., None, :].astype(jnp.float32) * cached[:, :, :, None]).sum(-1)

  # Only a sum over the last axis is vectorised.
  on_cpu = elementwise if transpose and lhs.shape[3] <= _MAX_ELEMENTWISE_QUERIES else product
  y = jax.lax.platform_dependent(lhs, cached, cpu=on_cpu, default=product)
  y = y.reshape(*x.shape[:-1], -1).swapaxes(2, 3)
  return y.reshape(groups, -1, *y.shape[3:])
