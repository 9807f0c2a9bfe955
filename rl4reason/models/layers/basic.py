"""Transformer building blocks. Matrix products take the dtype of their input.

Axis letters are those of `devices/arrays.py`.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from rl4reason.devices.arrays import Array
from rl4reason.models.architecture import Architecture
from rl4reason.models.precision import round_weight, saved
from rl4reason.models.products import for_each_row, project

PROJECTED = "projected"  # The `checkpoint_name` of the output of a `Linear`.


class Linear(nn.Module):
  """Computes x weight^T + bias, plus a LoRA term if the "lora" collection holds an adapter.

  The weight is [out, in], as Hugging Face stores it. The LoRA term is `lora_scale` x a^T b^T, with
  a [rank, in] and b [out, rank]. If a and b also have the leading axes of x, each token gets its
  own adapter.
  """

  features: int
  axes: tuple[str, str]  # The logical sharding axes of the weight's (out, in).
  use_bias: bool = False
  lora_scale: float = 1.0
  silent: bool = False  # Whether the weight is initialised to zero.

  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    random = nn.initializers.lecun_normal(in_axis=1, out_axis=0)
    init = nn.with_partitioning(nn.initializers.zeros if self.silent else random, self.axes)
    weight: Any = self.param("weight", init, (self.features, x.shape[-1]))
    y = project(x, weight)
    if self.has_variable("lora", "a"):
      a, b = (round_weight(self.variables["lora"][name], x.dtype) for name in "ab")
      y += _matvec(b, _matvec(a, x) * self.lora_scale)
    if self.use_bias:
      zeros = nn.with_partitioning(nn.initializers.zeros, self.axes[:1])
      bias: Any = self.param("bias", zeros, (self.features,))
      y += for_each_row(round_weight(bias, x.dtype), y.shape)
    return saved(y, PROJECTED)


def _matvec(matrix: jax.Array, x: jax.Array) -> jax.Array:
  """Multiplies each x [..., in] by one shared matrix [out, in], or by its own [..., out, in]."""
  if matrix.ndim == 2:
    return project(x, matrix)
  return (matrix * x[..., None, :]).sum(-1)


class RMSNorm(nn.Module):
  """Root-mean-square normalisation with a learnt scale, computed in float32."""

  eps: float
  dtype: str | None = None  # That of the output; by default that of the input.

  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    weight = self.param("weight", nn.initializers.ones, x.shape[-1:])
    x32 = x.astype(jnp.float32)
    normed = x32 * jax.lax.rsqrt(jnp.mean(x32 * x32, -1, keepdims=True) + self.eps)
    dtype = self.dtype or x.dtype
    scale = round_weight(weight, dtype).astype(jnp.float32)
    return (normed * for_each_row(scale, x.shape)).astype(dtype)


def rotary_tables(positions: Array, arch: Architecture) -> tuple[jax.Array, jax.Array]:
  """Returns the cosines and sines of rotary position embeddings (RoFormer, arXiv:2104.09864).

  Args:
    positions: [..., T], or [..., T, A] with `arch.rope_sections`, where each position axis drives
      its own section of the frequencies.
    arch: gives the frequencies.

  Returns:
    The cosines and the sines, each [..., T, H/2].
  """
  if sections := arch.rope_sections:
    positions = positions[..., np.repeat(np.arange(len(sections)), sections)]
  else:
    positions = positions[..., None]
  angles = positions.astype(jnp.float32) * _frequencies(arch)
  return jnp.cos(angles), jnp.sin(angles)


def rotate(x: jax.Array, tables: tuple[jax.Array, jax.Array]) -> jax.Array:
  """Applies `rotary_tables` to x [..., T, heads, H], pairing feature i with feature i + H/2."""
  cos, sin = (table[..., None, :] for table in tables)
  first, second = jnp.split(x, 2, axis=-1)
  rotated = [first * cos - second * sin, second * cos + first * sin]
  return jnp.concatenate(rotated, axis=-1).astype(x.dtype)


def _frequencies(arch: Architecture) -> np.ndarray:
  """Returns the rotary frequencies [H/2], with Llama 3's scaling if the model has it."""
  frequencies = arch.rope_theta ** -(np.arange(0, arch.head_width, 2) / arch.head_width)
  if scaling := arch.rope_scaling:
    turns = scaling.original_max_position_embeddings * frequencies / (2 * np.pi)
    band = [scaling.low_freq_factor, scaling.high_freq_factor]
    frequencies *= np.interp(turns, band, [1 / scaling.factor, 1])
  return frequencies.astype(np.float32)
