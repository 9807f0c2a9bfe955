"""Grouped-query attention over KV caches that the rows of a group may share.

Axis letters are those of `runtime/arrays.py`.
"""

import functools
from collections.abc import Sequence

import flax.struct
import jax
import jax.numpy as jnp

from rl4reason.models.cpu_ops import in_float32
from rl4reason.models.packed.blocks import MASKED
from rl4reason.runtime.arrays import Array

# Up to this many queries for each key-value head, a CPU computes the scores without a matmul.
_MAX_ELEMENTWISE_QUERIES = 4


@flax.struct.dataclass
class Seating:
  """Maps G rows to the C entries of a shared KV cache, such as one entry for each prompt.

  Each entry has W seats, and a row reads the entry in which it has a seat. Gathering the queries
  into their seats avoids copying the keys and values for every row.
  """

  seats: Array  # [B, G], each row's index into the flattened [C, W]
  sitters: Array  # [B, C, W], the inverse: each seat's row, which is arbitrary for an empty seat


Pair = tuple[jax.Array, jax.Array]
# How queries read one cache: an attention mask [B, G, T, S], and the cache's seating if it has one.
View = tuple[Array, Seating | None]


@flax.struct.dataclass
class Cache:
  """The keys and values of a span of tokens.

  With G = 1, all the rows of a group share the cache. With a `seating`, the keys and values have
  C entries in place of G.
  """

  keys: Array | None  # [L, B, G, K, S, H], or None if the caller stores them layer by layer
  values: Array | None  # [L, B, G, K, S, H], or None if `keys` is
  mask: Array  # [B, G, S], false at padding
  seating: Seating | None = None

  def view(self) -> View:
    """Returns the attention mask [B, G, 1, S], which holds for every query, and the seating."""
    return self.mask[:, :, None], self.seating


def attend(
  queries: jax.Array, caches: Sequence[Pair], views: Sequence[View]
) -> tuple[jax.Array, jax.Array]:
  """Attends over several KV caches with one softmax, without joining them or copying them per row.

  All the scores are held in memory at once, so this suits few queries. `packed` handles many.

  Args:
    queries: [B, G, K, T, R, H].
    caches: each cache's keys and values, [B, G or 1 or C, K, S, H].
    views: each cache's attention mask and seating.

  Returns:
    The output [B, G, K, T, R, H], and the attention weights [B, G, K, T, R, S] for probes, where
    S runs over the keys of all the caches.
  """
  scale = queries.shape[-1] ** -0.5
  scores = [
    jnp.where(
      mask[:, :, None, :, None], _cache_matmul(queries, keys, seating, "hs") * scale, MASKED
    )
    for (keys, _), (mask, seating) in zip(caches, views, strict=True)
  ]
  max_score = functools.reduce(jnp.maximum, [s.max(-1, keepdims=True) for s in scores])
  weights = [jnp.exp(s - jax.lax.stop_gradient(max_score)) for s in scores]
  total = sum(w.sum(-1, keepdims=True) for w in weights)
  output = sum(
    _cache_matmul(w.astype(values.dtype), values, seating, "sh")
    for w, (_, values), (_, seating) in zip(weights, caches, views, strict=True)
  )
  return jnp.astype(output / total, queries.dtype), jnp.concatenate(weights, -1) / total


def _cache_matmul(x: jax.Array, cached: jax.Array, seating: Seating | None, axes: str) -> jax.Array:
  """Multiplies each row of `x` by the keys or values of the cache entry that the row reads.

  Args:
    x: queries [B, G, K, T, R, H], or attention weights [B, G, K, T, R, S].
    cached: keys or values [B, G or 1 or C, K, S, H].
    seating: which entry each row reads. Without it, the rows are divided evenly among the entries.
    axes: the contracted axis and then the kept one: "hs" for queries, and "sh" for weights.

  Returns:
    Float32 scores [B, G, K, T, R, S] for "hs", or weighted values [B, G, K, T, R, H] for "sh".
  """
  take = jax.vmap(lambda x, rows: x.at[rows].get(mode="promise_in_bounds"))
  groups, entries, heads = cached.shape[:3]
  x = take(x, seating.sitters) if seating else x.reshape(groups, entries, -1, *x.shape[2:])
  x, contracted = x.swapaxes(2, 3), 3 + "sh".index(axes[0])
  lhs = x.reshape(groups, entries, heads, -1, x.shape[-1])

  def matmul(lhs: jax.Array, cached: jax.Array) -> jax.Array:
    # Not an einsum, which would let XLA transpose the cache.
    dims = ((4,), (contracted,)), ((0, 1, 2),) * 2
    return in_float32(functools.partial(jax.lax.dot_general, dimension_numbers=dims), lhs, cached)

  def elementwise(lhs: jax.Array, cached: jax.Array) -> jax.Array:
    # A CPU's matrix kernels would repack the whole cache for these few rows.
    return (lhs[..., None, :].astype(jnp.float32) * cached[:, :, :, None]).sum(-1)

  # Only a sum over the last axis is vectorised.
  on_cpu = elementwise if axes == "hs" and lhs.shape[3] <= _MAX_ELEMENTWISE_QUERIES else matmul
  y = jax.lax.platform_dependent(lhs, cached, cpu=on_cpu, default=matmul)
  y = y.reshape(*x.shape[:-1], -1).swapaxes(2, 3)
  y = y.reshape(groups, -1, *y.shape[3:])
  return take(y, seating.seats) if seating else y
