"""Chooses the dtype of a model's products, and rounds and moves its weights in that dtype.

XLA's CPU backend widens a bfloat16 array to float32 wherever it is sliced, scattered into or
carried through a loop. It leaves integers as they are, and on any device the casts cost nothing.
"""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh
from jax.typing import DTypeLike

from rl4reason.devices.properties import fastest_dtype
from rl4reason.models.architecture import Architecture
from rl4reason.runtime.errors import UserError

Dtype = Literal["auto", "float32", "bfloat16", "float16"]

_MIN_BFLOAT16_WIDTH = 512

_GOLDEN_RATIO = 40503  # 2^16 times its fractional part, whose multiples spread most evenly.
_DROPPED_BITS = {"bfloat16": 16, "float16": 13}  # Of a float32's fraction.
_INFINITY, _NAN = 0x7F800000, 0x7FC00000  # The bits of a float32.


def compute_dtype(dtype: Dtype, arch: Architecture, mesh: Mesh) -> str:
  """Returns the dtype of matrix products. "auto" is the fastest one that is safe for the model.

  On a CPU, 16 bits pay only on a single device, and for a model that is wide enough for the
  products to outweigh the casts.
  """
  # A norm after a sublayer lets training leave that sublayer's output at any size.
  overflows = arch.norms != "before"
  if dtype == "float16" and overflows:
    raise UserError(
      "Families that normalise their layers' outputs, such as Gemma and OLMo, overflow in float16. "
      "Use the dtype auto, bfloat16 or float32."
    )
  if dtype != "auto":
    return dtype
  device = mesh.devices.flat[0]
  is_worth_it = device.platform != "cpu" or (mesh.size == 1 and arch.width >= _MIN_BFLOAT16_WIDTH)
  fastest = fastest_dtype(device)
  return fastest if is_worth_it and not (fastest == "float16" and overflows) else "float32"


def round_weight(weight: jax.Array, dtype: DTypeLike) -> jax.Array:
  """Returns `weight` in `dtype`. The gradient passes through as it does for a cast.

  Published weights are exact in bfloat16, and RL moves most of them by far less than half the gap
  to the next value. Rounding to the nearest would return them to where they started, so that the
  policy would hardly change. Here each gap has a threshold of its own instead of its midpoint, and
  the thresholds are spread evenly. Moving many weights by a tenth of a gap then moves a tenth of
  them by a whole one. The result depends on the value alone, so the sampler and the trainer agree.
  """
  if weight.dtype == jnp.float32 and jnp.dtype(dtype).itemsize == 2:
    return _to_16_bits(weight, jnp.dtype(dtype).name)
  return weight.astype(dtype_as(weight, dtype))


def dtype_as(weight: Any, dtype: DTypeLike) -> Any:
  """Returns a weight's dtype once its model is cast to `dtype`. Quantised codes keep theirs."""
  return jnp.dtype(dtype if jnp.issubdtype(weight.dtype, jnp.floating) else weight.dtype)


@functools.partial(jax.jit, static_argnums=1)
def round_at_random(weight: jax.Array, dtype: str, key: jax.Array) -> jax.Array:
  """Rounds to bfloat16 or float16 with a random threshold for each weight, so that none is biased.

  `round_weight` does the same in bulk, but not twice over. It leaves few weights beside its own
  thresholds, and would then keep only 38% of the next small update.
  """
  dropped = _DROPPED_BITS[dtype]
  bits = jax.lax.bitcast_convert_type(weight.astype(jnp.float32), jnp.uint32)
  bits += jax.random.bits(key, weight.shape, jnp.uint32) >> (32 - dropped)
  return jax.lax.bitcast_convert_type(bits >> dropped << dropped, jnp.float32).astype(dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _to_16_bits(weight: jax.Array, dtype: str) -> jax.Array:
  bits, dropped = jax.lax.bitcast_convert_type(weight, jnp.uint32), _DROPPED_BITS[dtype]
  offset = ((bits >> dropped) * _GOLDEN_RATIO & 0xFFFF) >> (16 - dropped)
  # The offset would carry a NaN's bits over into the sign, and leave a zero.
  kept = jnp.where(bits & 0x7FFFFFFF > _INFINITY, _NAN, bits + offset) >> dropped
  if dtype == "bfloat16":
    return jax.lax.bitcast_convert_type(kept.astype(jnp.uint16), jnp.bfloat16)
  return jax.lax.bitcast_convert_type(kept << dropped, jnp.float32).astype(dtype)


@_to_16_bits.defjvp
def _to_16_bits_jvp(dtype: str, primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> Any:
  return _to_16_bits(primals[0], dtype), tangents[0].astype(dtype)


def storage_dtype(dtype: DTypeLike) -> Any:
  """Returns the dtype that `as_bits` gives for an array of `dtype`."""
  return jnp.dtype(jnp.uint16 if jnp.dtype(dtype) == jnp.bfloat16 else dtype)


def as_bits(x: jax.Array) -> jax.Array:
  """Returns the bits of a bfloat16 array, and any other array unchanged. It has no gradient."""
  return jax.lax.bitcast_convert_type(x, jnp.uint16) if x.dtype == jnp.bfloat16 else x


def from_bits(x: jax.Array) -> jax.Array:
  """Undoes `as_bits`."""
  return jax.lax.bitcast_convert_type(x, jnp.bfloat16) if x.dtype == jnp.uint16 else x


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def saved(x: jax.Array, name: str) -> jax.Array:
  """Returns `x`, named so that a remat policy can save it for the backward pass."""
  return x


@saved.defjvp
def _saved_jvp(name: str, primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> Any:
  return from_bits(checkpoint_name(as_bits(primals[0]), name)), tangents[0]
