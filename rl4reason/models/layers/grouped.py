"""The grouped matrix product, in which each run of rows is multiplied by its own expert's matrix.

A TPU has an instruction for it. Elsewhere `jax.lax.ragged_dot` multiplies every row by every
expert, so there a loop visits tiles of rows that each belong to one expert.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from rl4reason.models.attention.packing import power_of_two
from rl4reason.models.precision import as_bits, from_bits, round_weight
from rl4reason.models.products import matmul, outer_sum, precision_of, project

# A GPU multiplies this many rows by a matrix in the time that it takes to read it.
_FREE_ROWS = 128


def grouped_product(rows: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
  """Multiplies each row by the transpose of its expert's matrix, in the dtype of the rows.

  Args:
    rows: activations [rows, in], sorted by expert.
    weights: matrices [experts, out, in], which may be float32 master copies, or `as_bits`.
    sizes: [experts], how many rows each has. Any rows after those give zeros.

  Returns:
    The products [rows, out].
  """

  def on_tpu(rows: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
    matrices = round_weight(from_bits(weights), rows.dtype).mT
    products = jax.lax.ragged_dot(rows, matrices, sizes, precision_of(rows.dtype))
    return jnp.where(jnp.arange(len(rows))[:, None] < sizes.sum(), products, 0)

  on_cpu, on_gpu = (functools.partial(tiled_product, x) for x in (True, False))
  return jax.lax.platform_dependent(rows, weights, sizes, tpu=on_tpu, cpu=on_cpu, default=on_gpu)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def tiled_product(is_cpu: bool, rows: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
  """Computes `grouped_product` in a loop over tiles of rows, sized for a CPU or for a GPU."""
  return _multiply(is_cpu, rows, weights, sizes, transposed=True)


def _multiply(
  is_cpu: bool, rows: jax.Array, weights: jax.Array, sizes: jax.Array, *, transposed: bool
) -> jax.Array:
  dtype, rows, weights = rows.dtype, as_bits(rows), as_bits(weights)

  def visit(out: jax.Array, experts: Any, places: jax.Array) -> jax.Array:
    own, matrices = _take(rows, places), round_weight(from_bits(weights[experts]), dtype)
    if is_cpu and transposed:
      products = project(own[0], matrices[0])[None]
    else:
      products = matmul(own, matrices, transpose_b=transposed).astype(dtype)
    return out.at[places].set(as_bits(products), mode="drop")

  # If these zeros were constant, XLA would make every layer's before it ran the first.
  shape = len(rows), weights.shape[1 if transposed else 2]
  zeros = jnp.full(shape, jnp.minimum(sizes[0], 0), rows.dtype)
  return from_bits(_fold_tiles(is_cpu, visit, zeros, sizes, len(rows)))


def _backward(is_cpu: bool, inputs: tuple[jax.Array, ...], d_out: jax.Array) -> Any:
  """Takes the two gradients in separate loops, so that frozen experts' loop is compiled away."""
  rows, weights, sizes = inputs
  factors = as_bits(d_out), as_bits(rows)

  def visit(total: jax.Array, experts: Any, places: jax.Array) -> jax.Array:
    return total.at[experts].add(outer_sum(*(_take(x, places) for x in factors)))

  d_weights = _fold_tiles(is_cpu, visit, jnp.zeros(weights.shape), sizes, len(rows))
  d_rows = _multiply(is_cpu, d_out, weights, sizes, transposed=False)
  return d_rows, d_weights.astype(weights.dtype), None


tiled_product.defvjp(lambda is_cpu, *x: (tiled_product(is_cpu, *x), x), _backward)


def _fold_tiles(
  is_cpu: bool, visit: Callable[..., jax.Array], total: jax.Array, sizes: jax.Array, rows: int
) -> jax.Array:
  """Folds `visit(total, experts, places)` over batches of tiles, and skips experts without rows.

  `experts` indexes the batch's matrices. `places` [tiles, rows of a tile] holds the rows' indices,
  and is padded with one that is out of bounds.
  """
  ends, mean = jnp.cumsum(sizes), power_of_two(rows // len(sizes))
  if not is_cpu and len(sizes) <= rows <= len(sizes) * _FREE_ROWS // 2:
    # Decoding needs most experts, so it reads them all in place and copies none.
    def visit_all(i: jax.Array, total: jax.Array) -> jax.Array:
      places = (ends - sizes)[:, None] + i * _FREE_ROWS + jnp.arange(_FREE_ROWS)
      return visit(total, ..., jnp.where(places < ends[:, None], places, rows))

    return jax.lax.fori_loop(0, -(-sizes.max() // _FREE_ROWS), visit_all, total)

  tile, at_once = (min(max(mean, 16), 128), 1) if is_cpu else (min(max(mean // 2, 16), 512), 16)
  counts = -(-sizes // tile)
  last_tiles = jnp.cumsum(counts)
  tiles = jnp.arange(-(-(rows // tile + len(sizes)) // at_once) * at_once).reshape(-1, at_once)
  experts = jnp.minimum((tiles[..., None] >= last_tiles).sum(-1), len(sizes) - 1)
  starts = (ends - sizes)[experts] + (tiles - (last_tiles - counts)[experts]) * tile
  places = starts[..., None] + jnp.arange(tile)
  places = jnp.where(places < ends[experts, None], places, rows)
  steps = -(-last_tiles[-1] // at_once)
  return jax.lax.fori_loop(0, steps, lambda i, total: visit(total, experts[i], places[i]), total)


def _take(bits: jax.Array, places: jax.Array) -> jax.Array:
  return from_bits(bits.at[places].get(mode="fill", fill_value=0))
