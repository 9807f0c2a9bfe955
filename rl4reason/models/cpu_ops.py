"""Matrix products and sizes that are tuned for a CPU. On accelerators they are the plain ones."""

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from rl4reason.runtime.process import release_free_memory

_FEW_ROWS = 64
_Product = Callable[..., jax.Array]
_recent_shapes = collections.deque[tuple[int, ...]](maxlen=2)


class LogitChunks(NamedTuple):
  """How much of a micro-batch's logits a device forms at one time."""

  tokens: int
  vocabulary: int | None  # None is all of it.


def logit_chunks(mesh: Mesh) -> LogitChunks:
  """Returns the chunk sizes for the mesh's devices. On a CPU, a chunk fits in the cache."""
  is_cpu = mesh.devices.flat[0].platform == "cpu"
  return LogitChunks(512, 2048) if is_cpu else LogitChunks(1024, None)


def trim_heap_between_shapes(shape: tuple[int, ...]) -> None:
  """Gives free heap memory back to the kernel, unless the last two passes had this shape too.

  Passes of one shape soon reuse the same blocks, but those of another would not fit in the holes.
  """
  if list(_recent_shapes) != [shape] * 2:
    release_free_memory()
  _recent_shapes.append(shape)


def in_float32(product: _Product, a: jax.Array, b: jax.Array) -> jax.Array:
  """Returns `product(a, b)`, accumulated into float32 whatever the operands' dtype."""
  wide = functools.partial(product, preferred_element_type=jnp.float32)
  if a.dtype == b.dtype == jnp.float32:
    return wide(a, b)

  def widened(a: jax.Array, b: jax.Array) -> jax.Array:
    # XLA's CPU kernels lack bfloat16 x bfloat16 = float32 for some shapes.
    return wide(*jax.lax.optimization_barrier((a.astype(jnp.float32), b.astype(jnp.float32))))

  return jax.lax.platform_dependent(a, b, cpu=widened, default=wide)


def project(
  x: jax.Array, weight: jax.Array, preferred_element_type: DTypeLike | None = None
) -> jax.Array:
  """Returns x [..., in] times the transpose of `weight` [out, in]."""

  def plain(x: jax.Array, weight: jax.Array) -> jax.Array:
    return jnp.einsum("...i,oi->...o", x, weight, preferred_element_type=preferred_element_type)

  def weight_first(x: jax.Array, weight: jax.Array) -> jax.Array:
    # XLA's CPU kernels repack the right-hand operand on every call, which for a few rows costs
    # as much as the product. The barriers keep XLA from swapping the operands back.
    columns = jax.lax.optimization_barrier(x.reshape(-1, x.shape[-1]).T)
    product = jnp.matmul(weight, columns, preferred_element_type=preferred_element_type)
    return jax.lax.optimization_barrier(product).T.reshape(*x.shape[:-1], -1)

  if x.size <= _FEW_ROWS * x.shape[-1]:
    return jax.lax.platform_dependent(x, weight, cpu=weight_first, default=plain)
  on_cpu = jax.custom_vjp(plain)
  on_cpu.defvjp(lambda x, weight: (plain(x, weight), (x, weight)), _pull_back_on_cpu)
  return jax.lax.platform_dependent(x, weight, cpu=on_cpu, default=plain)


def _pull_back_on_cpu(inputs: tuple[jax.Array, jax.Array], d_y: jax.Array) -> tuple[Any, Any]:
  x, weight = inputs
  d_y = jax.lax.optimization_barrier(d_y.astype(x.dtype))
  d_weight = outer_sum(x, d_y).T if d_y.size > x.size else outer_sum(d_y, x)
  return d_y @ weight, d_weight.astype(weight.dtype)


def outer_sum(narrow: jax.Array, wide: jax.Array) -> jax.Array:
  """Returns the float32 sum [n, w] of the outer products of [..., n] and [..., w]."""

  def plain(narrow: jax.Array, wide: jax.Array) -> jax.Array:
    return jnp.einsum("...n,...w->nw", narrow, wide, preferred_element_type=jnp.float32)

  def fenced(narrow: jax.Array, wide: jax.Array) -> jax.Array:
    # A CPU transposes the first operand, which is quick only if it is narrow and already computed.
    fence = jax.lax.optimization_barrier
    narrow, wide = (x.reshape(-1, x.shape[-1]).astype(jnp.float32) for x in (narrow, wide))
    return fence(fence(fence(narrow).T) @ wide)

  return jax.lax.platform_dependent(narrow, wide, cpu=fenced, default=plain)
