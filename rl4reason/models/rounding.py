"""Rounds float32 master weights to the dtype of the products, without losing small updates."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

_GOLDEN_RATIO = 40503  # 2^16 times its fractional part, whose multiples spread most evenly.


def round_weight(weight: jax.Array, dtype: DTypeLike) -> jax.Array:
  """Returns `weight` in `dtype`. The gradient passes through as it does for a cast.

  Published weights are exact in bfloat16, and RL moves most of them by far less than half the gap
  to the next value. Rounding to the nearest would return them to where they started, so that the
  policy would hardly change. Here each gap has a threshold of its own instead of its midpoint, and
  the thresholds are spread evenly. Moving many weights by a tenth of a gap then moves a tenth of
  them by a whole one. The result depends on the value alone, so the sampler and the trainer agree.
  """
  if weight.dtype == jnp.float32 and jnp.dtype(dtype) == jnp.bfloat16:
    return _to_bfloat16(weight)
  return weight.astype(dtype)


@jax.custom_jvp
def _to_bfloat16(weight: jax.Array) -> jax.Array:
  bits = jax.lax.bitcast_convert_type(weight, jnp.uint32)
  offset = (bits >> 16) * _GOLDEN_RATIO & 0xFFFF
  return jax.lax.bitcast_convert_type(((bits + offset) >> 16).astype(jnp.uint16), jnp.bfloat16)


@_to_bfloat16.defjvp
def _to_bfloat16_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> Any:
  return _to_bfloat16(primals[0]), tangents[0].astype(jnp.bfloat16)
