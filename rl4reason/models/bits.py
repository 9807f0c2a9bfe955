"""Moves and saves bfloat16 arrays as 16-bit integers.

XLA's CPU backend widens a bfloat16 array to float32 wherever it is sliced, scattered into or
carried through a loop. It leaves integers as they are, and on any device the casts cost nothing.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike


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
