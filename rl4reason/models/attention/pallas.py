"""Packed attention as Pallas kernels for a TPU. Elsewhere they run in the interpreter.

A kernel's grid is (head, pair). It visits only those pairs of a query block and a key block in
which some query attends to some key, and pairs with the same output block are consecutive.
Axis letters are those of `devices/arrays.py`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from rl4reason.models.attention import blocks
from rl4reason.models.attention.blocks import Reach, Triple

_LARGEST_BLOCK = 512
# A pair's two block indices share one int32, since all pairs must fit the small scalar memory.
_SHIFT = 16


def attend(q: jax.Array, k: jax.Array, v: jax.Array, reach: Reach) -> jax.Array:
  """Attends within one pack.

  Args:
    q: queries [K, T, R, H].
    k: keys [K, T, H].
    v: values [K, T, H].
    reach: which queries see each key.

  Returns:
    The output [K, T, R, H].
  """
  by_head = q.swapaxes(1, 2)
  out = _attend(by_head.reshape(-1, *k.shape[1:]), k, v, reach)
  return out.reshape(by_head.shape).swapaxes(1, 2)


def _forward(q: jax.Array, k: jax.Array, v: jax.Array, reach: Reach) -> Any:
  def update(state: Triple, visible: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array) -> Triple:
    return blocks.absorb(state, q, k, v, visible)

  outputs = [(q.shape[-1], 0.0), (1, blocks.MASKED), (1, 0.0)]
  output, max_score, total = _over_pairs(update, [q], [k, v], reach, outputs, by_key=False)
  return (output / total).astype(q.dtype), max_score + jnp.log(total)


def _backward(q: jax.Array, k: jax.Array, v: jax.Array, reach: Reach, upstream: Triple) -> Triple:
  def summed(which: slice, *, by_key: bool) -> list[jax.Array]:
    def update(state: Any, visible: jax.Array, q: jax.Array, *rest: Any) -> list[jax.Array]:
      *upstream, k, v = rest
      grads = blocks.gradients(q, k, v, visible, tuple(upstream))[which]
      return [total + grad for total, grad in zip(state, grads, strict=True)]

    outputs = ([(q.shape[-1], 0.0)] * 3)[which]
    return _over_pairs(update, [q, *upstream], [k, v], reach, outputs, by_key=by_key)

  (d_q,), by_query_head = summed(slice(1), by_key=False), summed(slice(1, 3), by_key=True)
  d_k, d_v = (x.reshape(len(k), -1, *k.shape[1:]).sum(1) for x in by_query_head)
  return d_q, d_k, d_v


def _over_pairs(
  update: Callable[..., Sequence[jax.Array]],
  query_inputs: list[jax.Array],
  key_inputs: list[jax.Array],
  reach: Reach,
  outputs: Sequence[tuple[int, float]],
  *,
  by_key: bool,
) -> list[jax.Array]:
  """Runs a kernel that folds `update` over the pairs of a query block and a key block.

  Args:
    update: maps (state, visible, *query blocks, *key blocks) to the new state.
    query_inputs: arrays [K x R, T, width] that are cut into query blocks.
    key_inputs: arrays [K, T, width] that are cut into key blocks.
    reach: which queries see each key.
    outputs: the width and the initial value of each array of the state.
    by_key: whether the state accumulates for each key block, rather than for each query block.

  Returns:
    The final state, as float32 arrays [K x R, T, width].
  """
  heads, size, _ = query_inputs[0].shape
  block, heads_per_kv = math.gcd(size, _LARGEST_BLOCK), heads // len(key_inputs[0])
  count = size // block
  max_end = reach.ends.reshape(count, block).max(-1)
  needed = jnp.tri(count, dtype=bool) & (max_end > block * jnp.arange(count)[:, None])
  window = [] if reach.depths is None else [reach.depths[:, None], reach.horizons[None]]
  if window:
    shallowest = reach.depths.reshape(count, block).min(-1, keepdims=True)
    needed &= reach.horizons.reshape(count, block).max(-1) > shallowest
  outer, inner = jnp.nonzero(needed.T if by_key else needed, size=count * (count + 1) // 2)

  def query_and_key(pair: jax.Array) -> tuple[jax.Array, jax.Array]:
    outer, inner = pair >> _SHIFT, pair & (2**_SHIFT - 1)
    return (inner, outer) if by_key else (outer, inner)

  def kernel(pairs: Any, *refs: Any) -> None:
    limits, refs = refs[: 1 + len(window)], refs[1 + len(window) :]
    inputs, state, n = refs[: -len(outputs)], refs[-len(outputs) :], pl.program_id(1)

    @pl.when((n == 0) | (pairs[n] >> _SHIFT != pairs[jnp.maximum(n - 1, 0)] >> _SHIFT))
    def start() -> None:
      for ref, (_, value) in zip(state, outputs, strict=True):
        ref[...] = jnp.full(ref.shape, value, ref.dtype)

    queries, keys = (
      index * block + jax.lax.broadcasted_iota(jnp.int32, (block, block), axis)
      for axis, index in enumerate(query_and_key(pairs[n]))
    )
    visible = blocks.visibility(queries, keys, *(ref[...] for ref in limits))
    new = update([ref[...] for ref in state], visible, *(ref[...] for ref in inputs))
    for ref, value in zip(state, new, strict=True):
      ref[...] = value

  def spec(width: int, side: int, heads_per_kv: int = 1) -> pl.BlockSpec:
    return pl.BlockSpec(
      (None, block, width),
      lambda head, n, pairs: (jax.lax.div(head, heads_per_kv), query_and_key(pairs[n])[side], 0),
    )

  of_keys = pl.BlockSpec((1, block), lambda head, n, pairs: (0, query_and_key(pairs[n])[1]))
  of_queries = pl.BlockSpec((block, 1), lambda head, n, pairs: (query_and_key(pairs[n])[0], 0))
  grid = pltpu.PrefetchScalarGridSpec(
    num_scalar_prefetch=1,
    grid=(heads, needed.sum()),
    in_specs=[
      *[of_keys, of_queries, of_keys][: 1 + len(window)],
      *(spec(x.shape[-1], 0) for x in query_inputs),
      *(spec(x.shape[-1], 1, heads_per_kv) for x in key_inputs),
    ],
    out_specs=[spec(width, int(by_key)) for width, _ in outputs],
  )

  def call(*, interpret: bool) -> Any:
    return pl.pallas_call(
      kernel,
      [jax.ShapeDtypeStruct((heads, size, width), jnp.float32) for width, _ in outputs],
      grid_spec=grid,
      compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
      interpret=interpret,
    )

  inputs = outer << _SHIFT | inner, reach.ends[None], *window, *query_inputs, *key_inputs
  return jax.lax.platform_dependent(
    *inputs, tpu=call(interpret=False), default=call(interpret=True)
  )


_attend = blocks.differentiable(_forward, _backward)
