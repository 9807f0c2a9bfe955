"""Packed attention in plain JAX: each block of queries loops over only the keys that it attends to.

Axis letters are those of `devices/arrays.py`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from rl4reason.models.attention import blocks
from rl4reason.models.attention.blocks import Reach, Triple
from rl4reason.models.precision import as_bits, from_bits


def _block_size(head_width: int) -> int:
  """Returns the tokens in a block of queries. A block of keys has twice as many.

  With narrow heads the scores dominate the cost, and smaller blocks compute fewer masked ones.
  """
  return 128 if head_width > 16 else 64


def attend(q: jax.Array, k: jax.Array, v: jax.Array, reach: Reach) -> jax.Array:
  """Attends within one pack. Products take the inputs' dtype, and sums are float32.

  Args:
    q: queries [K, T, R, H].
    k: keys [K, T, H].
    v: values [K, T, H].
    reach: which queries see each key.

  Returns:
    The output [K, T, R, H], in the dtype of `q`.
  """

  def blocked(x: jax.Array) -> jax.Array:
    """Reshapes queries to [blocks, K, Q, H]. The R heads that share keys are folded into Q."""
    return x.reshape(len(x), x.shape[1] // _block_size(x.shape[-1]), -1, x.shape[-1]).swapaxes(0, 1)

  out = _attend(blocked(q), k, v, reach)
  return out.swapaxes(0, 1).reshape(q.shape)


def _fold_key_blocks(
  visit: Callable[[Any, jax.Array, jax.Array], Any], state: Any, i: Any, q: Any, reach: Reach
) -> Any:
  """Folds `visit(state, j, visible)` over the blocks of keys that query block `i` attends to.

  `j` [S] holds the keys' indices in the pack, and `visible` [Q, S] is the attention mask.
  """
  block, key_block = _block_size(q.shape[-1]), 2 * _block_size(q.shape[-1])
  (ends, depths, horizons), start, indices = reach, i * block, jnp.arange(len(reach.ends))
  needed = (indices < start + block) & (ends > start)
  if depths is not None:
    needed &= horizons > jax.lax.dynamic_slice_in_dim(depths, start, block).min()
  ranks = jnp.cumsum(needed)
  queries, count = start + jnp.arange(block).repeat(q.shape[-2] // block)[:, None], ranks[-1]

  def step(n: jax.Array, state: Any) -> Any:
    wanted = n * key_block + jnp.arange(1, key_block + 1)
    # The last block is padded with a key that is masked by giving it an end of 0.
    j = jnp.searchsorted(ranks, jnp.minimum(wanted, count))
    window = () if depths is None else (depths[queries], horizons[j])
    visible = blocks.visibility(queries, j, jnp.where(wanted <= count, ends[j], 0), *window)
    return visit(state, j, visible)

  return jax.lax.fori_loop(0, -(-count // key_block), step, state)


def _by_token(x: jax.Array) -> jax.Array:
  """Returns keys or values as bits [T, K, H], so that a block gathers whole rows."""
  return as_bits(x).swapaxes(0, 1)


def _take(x: jax.Array, j: jax.Array) -> jax.Array:
  return from_bits(x.at[j].get(mode="promise_in_bounds")).swapaxes(0, 1)


def _add(x: jax.Array, j: jax.Array, more: jax.Array) -> jax.Array:
  return x.at[j].add(more.swapaxes(0, 1), mode="promise_in_bounds")


def _forward(q: jax.Array, k: jax.Array, v: jax.Array, reach: Reach) -> Any:
  def query_block(inputs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    i, q = inputs[0], from_bits(inputs[1])

    def visit(state: Triple, j: jax.Array, visible: jax.Array) -> Triple:
      return blocks.absorb(state, q, _take(k, j), _take(v, j), visible)

    column = jnp.zeros((*q.shape[:-1], 1))
    start = jnp.zeros(q.shape), column + blocks.MASKED, column
    output, max_score, total = _fold_key_blocks(visit, start, i, q, reach)
    return as_bits((output / total).astype(q.dtype)), max_score + jnp.log(total)

  k, v = _by_token(k), _by_token(v)
  output, logsumexp = jax.lax.map(query_block, (jnp.arange(len(q)), as_bits(q)))
  return from_bits(output), logsumexp


def _backward(q: jax.Array, k: jax.Array, v: jax.Array, reach: Reach, upstream: Triple) -> Triple:
  def query_block(d_kv: Any, inputs: tuple[jax.Array, jax.Array, Triple]) -> tuple[Any, jax.Array]:
    i, q, upstream = jax.tree.map(from_bits, inputs)

    def visit(totals: Triple, j: jax.Array, visible: jax.Array) -> Triple:
      d_q, d_k, d_v = blocks.gradients(q, _take(k, j), _take(v, j), visible, upstream)
      return totals[0] + d_q, _add(totals[1], j, d_k), _add(totals[2], j, d_v)

    d_q, d_k, d_v = _fold_key_blocks(visit, (jnp.zeros(q.shape), *d_kv), i, q, reach)
    return (d_k, d_v), d_q

  k, v = _by_token(k), _by_token(v)
  zeros = jnp.zeros(k.shape), jnp.zeros(v.shape)
  blocked = jax.tree.map(as_bits, (jnp.arange(len(q)), q, upstream))
  (d_k, d_v), d_q = jax.lax.scan(query_block, zeros, blocked)
  return d_q, d_k.swapaxes(0, 1), d_v.swapaxes(0, 1)


_attend = blocks.differentiable(_forward, _backward)
