"""Grouped-query attention over caches that the rows of a group may share.

Axes: L layers, P groups, G rows of a group, T queries, S keys, K key-value heads,
R query heads to each of those, H head width.
"""

import functools
from collections.abc import Sequence
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp

from rl4reason.models.cpu_ops import in_float32
from rl4reason.models.packed.blocks import MASKED

_FEW_READERS = 4


@flax.struct.dataclass
class Seating:
  """Lets G rows read a cache of C entries, each of which has N seats for its readers."""

  seats: Any  # [P, G], each row's place in the flattened [C, N]
  sitters: Any  # [P, C, N], the row in each seat; any row in an empty one


Pair = tuple[jax.Array, jax.Array]
View = tuple[jax.Array, Seating | None]  # Which keys each query sees, [P, G, T, S], and how.


@flax.struct.dataclass
class Cache:
  """Keys and values of a stretch of tokens. With G = 1 it serves every row of its group.

  With a `seating`, keys and values have C entries in place of G.
  """

  keys: Any  # [L, P, G, K, S, H]
  values: Any
  mask: Any  # [P, G, S], false at padding
  seating: Seating | None = None

  def view(self) -> View:
    return self.mask[:, :, None], self.seating


def attend(
  queries: jax.Array, stretches: Sequence[Pair], views: Sequence[View]
) -> tuple[jax.Array, jax.Array]:
  """One softmax over several stretches of keys, which are neither joined nor repeated per row.

  All scores exist at once, so this is for few queries; `packed` is for many.

  Args:
    queries: [P, G, K, T, R, H].
    stretches: keys and values, each [P, G or 1 or C, K, S, H].
    views: one for each stretch.

  Returns:
    The mixed values [P, G, K, T, R, H], and the weights [P, G, K, T, R, all S] for read-outs.
  """
  scale = queries.shape[-1] ** -0.5
  scores = [
    jnp.where(mask[:, :, None, :, None], _product(queries, keys, seating, "hs") * scale, MASKED)
    for (keys, _), (mask, seating) in zip(stretches, views, strict=True)
  ]
  peak = functools.reduce(jnp.maximum, [s.max(-1, keepdims=True) for s in scores])
  weights = [jnp.exp(s - jax.lax.stop_gradient(peak)) for s in scores]
  total = sum(w.sum(-1, keepdims=True) for w in weights)
  mixed = sum(
    _product(w.astype(values.dtype), values, seating, "sh")
    for w, (_, values), (_, seating) in zip(weights, stretches, views, strict=True)
  )
  return jnp.astype(mixed / total, queries.dtype), jnp.concatenate(weights, -1) / total


def _product(x: jax.Array, stretch: jax.Array, seating: Seating | None, axes: str) -> jax.Array:
  """Sums over the first of `axes`, and keeps the second."""
  take = jax.vmap(lambda x, rows: x.at[rows].get(mode="promise_in_bounds"))
  groups, entries, heads = stretch.shape[:3]
  x = take(x, seating.sitters) if seating else x.reshape(groups, entries, -1, *x.shape[2:])
  x, summed = x.swapaxes(2, 3), 3 + "sh".index(axes[0])
  readers = x.reshape(groups, entries, heads, -1, x.shape[-1])

  def matrices(readers: jax.Array, stretch: jax.Array) -> jax.Array:
    # Not an einsum, which would let XLA transpose the cache.
    dims = ((4,), (summed,)), ((0, 1, 2),) * 2
    return in_float32(
      functools.partial(jax.lax.dot_general, dimension_numbers=dims), readers, stretch
    )

  def elementwise(readers: jax.Array, stretch: jax.Array) -> jax.Array:
    # A CPU's matrix kernels would repack the whole cache for these few rows.
    return (readers[..., None, :].astype(jnp.float32) * stretch[:, :, :, None]).sum(-1)

  # Only a sum over the last axis is vectorised.
  on_cpu = elementwise if axes == "hs" and readers.shape[3] <= _FEW_READERS else matrices
  y = jax.lax.platform_dependent(readers, stretch, cpu=on_cpu, default=matrices)
  y = y.reshape(*x.shape[:-1], -1).swapaxes(2, 3)
  y = y.reshape(groups, -1, *y.shape[3:])
  return take(y, seating.seats) if seating else y
