"""Transformer building blocks. Each computes in the dtype of its input."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from rl4reason.models.architecture import Architecture
from rl4reason.models.cpu_ops import project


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
