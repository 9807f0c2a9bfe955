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

from rl4reason.models.layers import in_float32
from rl4reason.runtime.mesh import constrain

# Finite, so that a row of padding alone gives finite values and gradients.
_MASKED = -1e30


@flax.struct.dataclass
class Cache:
  """Keys and values of a stretch of tokens. With G = 1 it serves every row of its group."""

  keys: Any  # [L, P, G, K, S, H], or a list over L for an unrolled decoder
  values: Any
  mask: jax.Array  # [P, G, S], false at padding

  def write(self, new: "Cache", slot: jax.Array) -> "Cache":
    """This cache with `new` at `slot`. The caller keeps it in range, since XLA would clamp."""
    put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=slot, axis=-2)
    keys, values = jax.tree.map(put, (self.keys, self.values), (new.keys, new.values))
    return Cache(keys, values, put(self.mask, new.mask, axis=-1))

  def unrolled(self) -> "Cache":
    """An array for each layer, split over the mesh by group and by head."""
    keys, values = (
      [constrain(layer, "batch", None, "heads") for layer in x] for x in (self.keys, self.values)
    )
    return Cache(keys, values, constrain(self.mask, "batch"))


def attend(
  queries: jax.Array,
  stretches: Sequence[tuple[jax.Array, jax.Array]],
  masks: Sequence[jax.Array],
) -> tuple[jax.Array, jax.Array]:
  """One softmax over several stretches of keys, which are neither joined nor repeated per row.

  Args:
    queries: [P, G, K, T, R, H].
    stretches: keys and values, each [P, G or 1, K, S, H].
    masks: for each stretch, which keys each query sees; broadcastable to [P, G, T, S].

  Returns:
    The mixed values [P, G, K, T, R, H], and the weights [P, G, K, T, R, all S] for read-outs.
  """
  scale = queries.shape[-1] ** -0.5
  scores = [
    jnp.where(mask[:, :, None, :, None], _product(queries, keys, "h", "s") * scale, _MASKED)
    for (keys, _), mask in zip(stretches, masks, strict=True)
  ]
  peak = functools.reduce(jnp.maximum, [s.max(-1, keepdims=True) for s in scores])
  weights = [jnp.exp(s - jax.lax.stop_gradient(peak)) for s in scores]
  total = sum(w.sum(-1, keepdims=True) for w in weights)
  mixed = sum(
    _product(w.astype(values.dtype), values, "s", "h")
    for w, (_, values) in zip(weights, stretches, strict=True)
  )
  return jnp.astype(mixed / total, queries.dtype), jnp.concatenate(weights, -1) / total


def _product(x: jax.Array, stretch: jax.Array, summed: str, kept: str) -> jax.Array:
  shared = stretch.shape[1] == 1
  equation = f"pgktr{summed},{'pksh' if shared else 'pgksh'}->pgktr{kept}"
  stretch = stretch[:, 0] if shared else stretch
  return in_float32(functools.partial(jnp.einsum, equation), x, stretch)
