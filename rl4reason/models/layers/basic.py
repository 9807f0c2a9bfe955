"""Linear maps and norms. Matrix products take the dtype of their input.

Axis letters are those of `devices/arrays.py`.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from rl4reason.models.layers.quantised import dequantise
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
    y = project(x, weight_of(self, init, (self.features, x.shape[-1]), x))
    if self.has_variable("lora", "a"):
      a, b = (round_weight(self.variables["lora"][name], x.dtype) for name in "ab")
      y += _matvec(b, _matvec(a, x) * self.lora_scale)
    if self.use_bias:
      zeros = nn.with_partitioning(nn.initializers.zeros, self.axes[:1])
      bias: Any = self.param("bias", zeros, (self.features,))
      y += for_each_row(round_weight(bias, x.dtype), y.shape)
    return saved(y, PROJECTED)


def weight_of(module: nn.Module, init: Any, shape: tuple[int, ...], x: jax.Array) -> Any:
  """Returns a module's parameter "weight". One that is quantised is expanded for the input `x`."""
  if not module.has_variable("params", "codes"):
    return module.param("weight", init, shape)
  # Unless it had to wait for its input, XLA would expand every matrix before the first is used.
  codes, scales = (module.variables["params"][name] for name in ("codes", "scales"))
  zero, _ = jax.lax.optimization_barrier((jnp.zeros((), codes.dtype), jax.lax.stop_gradient(x)))
  return dequantise({"codes": codes | zero, "scales": scales}, x.dtype)


def _matvec(matrix: jax.Array, x: jax.Array) -> jax.Array:
  """Multiplies each x [..., in] by one shared matrix [out, in], or by its own [..., out, in]."""
  if matrix.ndim == 2:
    return project(x, matrix)
  return (matrix * x[..., None, :]).sum(-1)


class RMSNorm(nn.Module):
  """Root-mean-square normalisation with a learnt scale, computed in float32."""

  eps: float
  dtype: str | None = None  # That of the output; by default that of the input.
  offset: float = 0.0  # The scale is `gain` times the sum of this and the weight.
  gain: float = 1.0

  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    weight = self.param("weight", nn.initializers.constant(1 - self.offset), x.shape[-1:])
    x32 = x.astype(jnp.float32)
    normed = x32 * jax.lax.rsqrt(jnp.mean(x32 * x32, -1, keepdims=True) + self.eps)
    dtype = self.dtype or x.dtype
    scale = (round_weight(weight, dtype).astype(jnp.float32) + self.offset) * self.gain
    return (normed * for_each_row(scale, x.shape)).astype(dtype)
