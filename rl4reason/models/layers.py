"""Transformer building blocks. Each computes in the dtype of its input."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from rl4reason.models.architecture import Architecture

_FEW_ROWS = 64
_Product = Callable[..., jax.Array]


def in_float32(product: _Product, a: jax.Array, b: jax.Array) -> jax.Array:
  """`product(a, b)`, accumulated into float32 whatever the operands' dtype."""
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
  """x [..., in] times the transpose of `weight` [out, in]."""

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
  """The float32 sum [n, w] of the outer products of [..., n] and [..., w]."""

  def plain(narrow: jax.Array, wide: jax.Array) -> jax.Array:
    return jnp.einsum("...n,...w->nw", narrow, wide, preferred_element_type=jnp.float32)

  def fenced(narrow: jax.Array, wide: jax.Array) -> jax.Array:
    # A CPU transposes the first operand, which is quick only if it is narrow and already computed.
    fence = jax.lax.optimization_barrier
    narrow, wide = (x.reshape(-1, x.shape[-1]).astype(jnp.float32) for x in (narrow, wide))
    return fence(fence(fence(narrow).T) @ wide)

  return jax.lax.platform_dependent(narrow, wide, cpu=fenced, default=plain)


class Linear(nn.Module):
  """x W^T + bias, plus a low-rank delta wherever the "lora" collection holds one.

  The weight is [out, in], as Hugging Face stores it. The delta is `lora_scale` x A^T B^T with
  A [rank, in] and B [out, rank]; given x's leading axes too, each token has its own.
  """

  features: int
  axes: tuple[str, str]  # Logical names of (out, in).
  use_bias: bool = False
  lora_scale: float = 1.0
  silent: bool = False  # The weight starts at zero.

  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    random = nn.initializers.lecun_normal(in_axis=1, out_axis=0)
    init = nn.with_partitioning(nn.initializers.zeros if self.silent else random, self.axes)
    weight: Any = self.param("weight", init, (self.features, x.shape[-1]))
    y = project(x, weight.astype(x.dtype))
    if self.has_variable("lora", "a"):
      a, b = (self.variables["lora"][name].astype(x.dtype) for name in "ab")
      y += _times(b, _times(a, x) * self.lora_scale)
    if self.use_bias:
      zeros = nn.with_partitioning(nn.initializers.zeros, self.axes[:1])
      bias: Any = self.param("bias", zeros, (self.features,))
      y += bias.astype(x.dtype)
    return y


def _times(matrix: jax.Array, x: jax.Array) -> jax.Array:
  """One matrix [out, in] times each x [..., in], or each x times its own [..., out, in]."""
  if matrix.ndim == 2:
    return jnp.einsum("...i,oi->...o", x, matrix)
  return (matrix * x[..., None, :]).sum(-1)


class RMSNorm(nn.Module):
  eps: float

  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    weight = self.param("weight", nn.initializers.ones, x.shape[-1:])
    wide = x.astype(jnp.float32)
    unit = wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + self.eps)
    return unit.astype(x.dtype) * weight.astype(x.dtype)


def rotary_tables(positions: jax.Array, arch: Architecture) -> tuple[jax.Array, jax.Array]:
  """Cosines and sines [..., T, H/2] of `positions` [..., T] (RoFormer, arXiv:2104.09864).

  With `arch.rope_sections`, positions are [..., T, axes] and each axis turns its own section.
  """
  if sections := arch.rope_sections:
    positions = positions[..., np.repeat(np.arange(len(sections)), sections)]
  else:
    positions = positions[..., None]
  angles = positions.astype(jnp.float32) * _frequencies(arch)
  return jnp.cos(angles), jnp.sin(angles)


def rotate(x: jax.Array, tables: tuple[jax.Array, jax.Array]) -> jax.Array:
  """Turns heads [..., T, N, H], pairing feature i with feature i + H/2."""
  cos, sin = (table[..., None, :] for table in tables)
  first, second = jnp.split(x, 2, axis=-1)
  turned = [first * cos - second * sin, second * cos + first * sin]
  return jnp.concatenate(turned, axis=-1).astype(x.dtype)


def _frequencies(arch: Architecture) -> np.ndarray:
  frequencies = arch.rope_theta ** -(np.arange(0, arch.head_width, 2) / arch.head_width)
  if scaling := arch.rope_scaling:
    turns = scaling.original_max_position_embeddings * frequencies / (2 * np.pi)
    band = [scaling.low_freq_factor, scaling.high_freq_factor]
    frequencies *= np.interp(turns, band, [1 / scaling.factor, 1])
  return frequencies.astype(np.float32)
