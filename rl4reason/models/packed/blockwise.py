"""Packed attention in plain JAX: each block of queries loops over only the keys that it attends to.

Axis letters are those of `runtime/arrays.py`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from rl4reason.models.packed import blocks
from rl4reason.models.packed.blocks import Triple


def _block_size(head_width: int) -> int:
  """Returns the tokens in a block of queries. A block of keys has twice as many.

  With narrow heads the scores dominate the cost, and smaller blocks compute fewer masked ones.
  """
  return 128 if head_width > 16 else 64


def attend(q: jax.Array, k: jax.Array, v: jax.Array, ends: jax.Array) -> jax.Array:
  """Attends within one pack, computing in float32.

  Args:
    q: queries [K, T, R, H].
    k: keys [K, T, H].
    v: values [K, T, H].
    ends: the pack's `PrefixTreeMask.ends`, [T].

  Returns:
    The output [K, T, R, H], in the dtype of `q`.
  """

  def blocked(x: jax.Array) -> jax.Array:
    """Reshapes queries to [blocks, K, Q, H]. The R heads that share keys are folded into Q."""
    return x.reshape(len(x), len(ends) // _block_size(x.shape[-1]), -1, x.shape[-1]).swapaxes(0, 1)

  out = _attend(*(x.astype(jnp.float32) for x in (blocked(q), k, v)), ends)
  return out.swapaxes(0, 1).reshape(q.shape).astype(q.dtype)


def _fold_key_blocks(
  visit: Callable[[Any, jax.Array, jax.Array], Any], state: Any, i: Any, q: Any, ends: jax.Array
) -> Any:
  """Folds `visit(state, j, visible)` over the blocks of keys that query block `i` attends to.

  `j` [S] holds the keys' indices in the pack, and `visible` [Q, S] is the attention mask.
  """
  block, key_block = _block_size(q.shape[-1]), 2 * _block_size(q.shape[-1])
  start, indices = i * block, jnp.arange(len(ends))
  needed = (indices < start + block) & (ends > start)
  # The indices are padded with the pack's last token, which `step` masks by giving it an end of 0.
  size = len(ends) + -len(ends) % key_block
  order = jnp.nonzero(needed, size=size, fill_value=len(ends) - 1)[0].reshape(-1, key_block)
  queries, count = start + jnp.arange(block).repeat(q.shape[-2] // block)[:, None], needed.sum()

  def step(n: jax.Array, state: Any) -> Any:
    j, real = order[n], n * key_block + jnp.arange(key_block) < count
    return visit(state, j, blocks.visibility(queries, j, jnp.where(real, ends[j], 0)))

  return jax.lax.fori_loop(0, -(-count // key_block), step, state)


def _take(x: jax.Array, j: jax.Array) -> jax.Array:
  return x.at[:, j].get(mode="promise_in_bounds")


def _add(x: jax.Array, j: jax.Array, more: jax.Array) -> jax.Array:
  return x.at[:, j].add(more, mode="promise_in_bounds")


def _forward(q: jax.Array, k: jax.Array, v: jax.Array, ends: jax.Array) -> Any:
  def query_block(inputs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    i, q = inputs

    def visit(state: Triple, j: jax.Array, visible: jax.Array) -> Triple:
      return blocks.absorb(state, q, _take(k, j), _take(v, j), visible)

    column = jnp.zeros_like(q[..., :1])
    start = jnp.zeros_like(q), column + blocks.MASKED, column
    output, max_score, total = _fold_key_blocks(visit, start, i, q, ends)
    return output / total, max_score + jnp.log(total)

  return jax.lax.map(query_block, (jnp.arange(len(q)), q))


def _backward(
  q: jax.Array, k: jax.Array, v: jax.Array, ends: jax.Array, upstream: Triple
) -> Triple:
  def query_block(d_kv: Any, inputs: tuple[jax.Array, jax.Array, Triple]) -> tuple[Any, jax.Array]:
    i, q, upstream = inputs

    def visit(totals: Triple, j: jax.Array, visible: jax.Array) -> Triple:
      d_q, d_k, d_v = blocks.gradients(q, _take(k, j), _take(v, j), visible, upstream)
      return totals[0] + d_q, _add(totals[1], j, d_k), _add(totals[2], j, d_v)

    d_q, d_k, d_v = _fold_key_blocks(visit, (jnp.zeros_like(q), *d_kv), i, q, ends)
    return (d_k, d_v), d_q

  zeros = jnp.zeros_like(k), jnp.zeros_like(v)
  (d_k, d_v), d_q = jax.lax.scan(query_block, zeros, (jnp.arange(len(q)), q, upstream))
  return d_q, d_k, d_v


_attend = blocks.differentiable(_forward, _backward)
