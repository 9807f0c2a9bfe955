"""Matrix products that accumulate in float32, whatever the dtype of their operands.

On accelerators they are the plain ones. XLA's CPU backend uses the processor's bfloat16
instructions only if the result is float32 and both operands are stored row by row, so on a CPU the
products and their gradients are written out in that form.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from rl4reason.models.precision import round_weight

_FEW_ROWS = 64
_FEW_TERMS = 2**15  # A smaller sum is quick as it is, and its product would only add to compiling.
_SMALLEST_BFLOAT16_SIDE = 2  # XLA's CPU backend rewrites a thinner product into one that it lacks.

_fence = jax.lax.optimization_barrier
# An inlined jit caches a product's trace by shape, and leaves the compiled program unchanged.
_traced_once = functools.partial(jax.jit, inline=True)


def precision_of(dtype: DTypeLike) -> str | None:
  """Returns the precision for a product in `dtype`.

  By default a GPU would round float32 operands to TF32, and a TPU to bfloat16.
  """
  return "highest" if dtype == jnp.float32 else None


@_traced_once(static_argnames="transpose_b")
def matmul(a: jax.Array, b: jax.Array, *, transpose_b: bool = False) -> jax.Array:
  """Multiplies stacks of matrices in the dtype of `b`.

  Args:
    a: matrices [..., m, k].
    b: matrices [..., k, n] with the same leading axes, or [..., n, k] with `transpose_b`.
    transpose_b: whether to multiply by the transpose of each matrix of `b`.

  Returns:
    The float32 products [..., m, n].
  """
  a = a.astype(b.dtype)
  plain = functools.partial(_dot, transpose_b=transpose_b)
  if b.dtype == jnp.float32:
    return plain(a, b)

  def on_cpu(a: jax.Array, b: jax.Array) -> jax.Array:
    return _dot_on_cpu(row_major(a), row_major(b), transpose_b=transpose_b)

  return jax.lax.platform_dependent(a, b, cpu=on_cpu, default=plain)


@_traced_once
def outer_sum(a: jax.Array, b: jax.Array) -> jax.Array:
  """Returns the float32 sums [..., m, n] of the outer products of [..., t, m] and [..., t, n]."""

  def plain(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(
      "...tm,...tn->...mn",
      a,
      b,
      precision=precision_of(b.dtype),
      preferred_element_type=jnp.float32,
    )

  def on_cpu(a: jax.Array, b: jax.Array) -> jax.Array:
    if a.shape[-1] > b.shape[-1]:
      return on_cpu(b, a).mT
    # A CPU transposes the first operand, which is quick only if it is narrow and already computed.
    return _fence(_dot_on_cpu(row_major(_fence(a).mT), b))

  return jax.lax.platform_dependent(a.astype(b.dtype), b, cpu=on_cpu, default=plain)


@_traced_once(static_argnames="dtype")
def project(x: jax.Array, weight: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
  """Multiplies activations by the transpose of a weight, in the dtype of the activations.

  Args:
    x: activations [..., in].
    weight: a matrix [out, in], which may be a float32 master copy.
    dtype: that of the result; by default that of `x`.

  Returns:
    The product [..., out].
  """
  dtype = dtype or x.dtype

  def plain(x: jax.Array, weight: jax.Array) -> jax.Array:
    return jnp.einsum(
      "...i,oi->...o",
      x,
      round_weight(weight, x.dtype),
      precision=precision_of(x.dtype),
      preferred_element_type=dtype,
    )

  def on_cpu(x: jax.Array, weight: jax.Array) -> jax.Array:
    rows = x.reshape(-1, x.shape[-1])
    is_few = len(rows) <= _FEW_ROWS and x.dtype == jnp.float32
    product = _weight_first(rows, weight) if is_few else _project_on_cpu(rows, weight)
    return product.astype(dtype).reshape(*x.shape[:-1], -1)

  return jax.lax.platform_dependent(x, weight, cpu=on_cpu, default=plain)


def _weight_first(rows: jax.Array, weight: jax.Array) -> jax.Array:
  # XLA's float32 kernels repack the right-hand operand on every call, which for a few rows costs
  # as much as the product. The barriers keep XLA from swapping the operands back.
  return _fence(jnp.matmul(round_weight(weight, rows.dtype), _fence(rows.T))).T


@jax.custom_vjp
def _project_on_cpu(rows: jax.Array, weight: jax.Array) -> jax.Array:
  return _dot_on_cpu(rows, round_weight(weight, rows.dtype), transpose_b=True)


def _project_backward(inputs: tuple[jax.Array, jax.Array], d_y: jax.Array) -> tuple[Any, Any]:
  rows, weight = inputs
  d_y = _fence(d_y.astype(rows.dtype))
  d_weight, d_rows = outer_sum(d_y, rows), _dot_on_cpu(d_y, round_weight(weight, rows.dtype))
  return d_rows.astype(rows.dtype), d_weight.astype(weight.dtype)


_project_on_cpu.defvjp(lambda *inputs: (_project_on_cpu(*inputs), inputs), _project_backward)


@_traced_once(static_argnames="shape")
def for_each_row(vector: jax.Array, shape: tuple[int, ...]) -> jax.Array:
  """Broadcasts a bias or a scale [n] to `shape`, which is [..., n].

  Its gradient is a sum over the rows. XLA's CPU backend vectorises only sums over the last axis, so
  on a CPU this one is written as a product with a vector of ones.
  """
  if math.prod(shape) < _FEW_TERMS:
    return jnp.broadcast_to(vector, shape)
  return _broadcast(vector, shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _broadcast(vector: jax.Array, shape: tuple[int, ...]) -> jax.Array:
  return jnp.broadcast_to(vector, shape)


@_traced_once
def _sum_of_rows(x: jax.Array) -> jax.Array:
  def plain(x: jax.Array) -> jax.Array:
    return x.sum(range(x.ndim - 1))

  def on_cpu(x: jax.Array) -> jax.Array:
    rows = _fence(x.reshape(-1, x.shape[-1]).astype(jnp.float32))
    return (_fence(jnp.ones(len(rows), jnp.float32)) @ rows).astype(x.dtype)

  return jax.lax.platform_dependent(x, cpu=on_cpu, default=plain)


_broadcast.defvjp(
  lambda vector, shape: (_broadcast(vector, shape), None),
  lambda shape, _, d_y: (_sum_of_rows(d_y),),
)


def _dot(a: jax.Array, b: jax.Array, *, transpose_b: bool = False) -> jax.Array:
  # Not an einsum, which would let XLA transpose a KV cache.
  stack = tuple(range(a.ndim - 2))
  axes = ((a.ndim - 1,), (b.ndim - (1 if transpose_b else 2),)), (stack, stack)
  return jax.lax.dot_general(a, b, axes, precision_of(b.dtype), preferred_element_type=jnp.float32)


def _dot_on_cpu(a: jax.Array, b: jax.Array, *, transpose_b: bool = False) -> jax.Array:
  if b.dtype != jnp.float32 and min(*a.shape[-2:], *b.shape[-2:]) < _SMALLEST_BFLOAT16_SIDE:
    a, b = _fence((a.astype(jnp.float32), b.astype(jnp.float32)))
  return _dot(a, b, transpose_b=transpose_b)


def row_major(x: jax.Array) -> jax.Array:
  """Returns `x`, in a way that keeps XLA from folding an earlier transpose into the product."""
  return _fence(x.reshape(-1)).reshape(x.shape)
