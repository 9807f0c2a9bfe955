"""Frozen weights in 8 or 4 bits. Each block of a row has one scale, its largest magnitude.

A module's "weight" [..., in] is replaced by its "codes" and its "scales" [..., in / block]. The
codes are int8 [..., in], or for NF4 (QLoRA, arXiv:2305.14314) uint8 [..., in / 2]. A byte then
holds one weight from each half of its block.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

Format = Literal["int8", "nf4"]

_BLOCK = 64
# The quantiles of a normal distribution that QLoRA chose, scaled to run from -1 to 1.
_NF4 = np.array([
  -1.0, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.0910500, 0.0,
  0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.5626170, 0.7229568, 1.0,
], np.float32)  # fmt: skip


@functools.partial(jax.jit, static_argnums=1)
def quantise(weight: jax.Array, to: Format) -> dict[str, jax.Array]:
  """Returns the "codes" and the "scales" of a weight [..., in]."""
  blocks = weight.astype(jnp.float32).reshape(*weight.shape[:-1], -1, _block(weight.shape[-1]))
  # Scales are exact in bfloat16, so that no later cast of a model's weights changes them.
  scales = jnp.abs(blocks).max(-1).astype(jnp.bfloat16)
  unit = jnp.clip(blocks / jnp.where(scales == 0, 1, scales)[..., None].astype(jnp.float32), -1, 1)
  if to == "int8":
    codes = jnp.round(127 * unit).astype(jnp.int8)
  else:
    ranks: Any = sum((unit > edge).astype(jnp.uint8) for edge in (_NF4[1:] + _NF4[:-1]) / 2)
    low, high = jnp.split(ranks, 2, axis=-1)
    codes = low | high << 4
  return {"codes": codes.reshape(*weight.shape[:-1], -1), "scales": scales}


def dequantise(stored: Mapping[str, Any], dtype: Any) -> jax.Array:
  """Returns the weight [..., in] that the result of `quantise` stands for."""
  scales = stored["scales"].astype(jnp.float32)[..., None]
  codes = stored["codes"].reshape(*scales.shape[:-1], -1)
  if codes.dtype == jnp.int8:
    blocks = codes * (scales / 127)
  else:
    ranks = codes[..., None, :] >> np.array([[0], [4]], np.uint8) & 15
    blocks = jnp.asarray(_NF4).at[ranks].get(mode="promise_in_bounds") * scales[..., None]
  return blocks.astype(dtype).reshape(*codes.shape[:-2], -1)


def _block(width: int) -> int:
  return math.gcd(width, _BLOCK)
