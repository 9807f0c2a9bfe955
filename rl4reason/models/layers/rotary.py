"""Rotary position embeddings. Axis letters are those of `devices/arrays.py`."""

import jax
import jax.numpy as jnp
import numpy as np

from rl4reason.devices.arrays import Array
from rl4reason.models.architecture import Rope


def frequencies_of(rope: Rope, head_width: int) -> np.ndarray:
  """Returns the angle in radians by which each pair of features turns from token to token."""
  width = int(head_width * rope.share)
  return rope.theta ** -(np.arange(0, width, 2) / width) * np.array(rope.speeds or 1)


def rotary_tables(positions: Array, rope: Rope, head_width: int) -> tuple[jax.Array, jax.Array]:
  """Returns the cosines and the sines [..., T, pairs] of positions [..., T] or [..., T, A]."""
  positions = positions[..., np.array(rope.axes)] if rope.axes else positions[..., None]
  angles = positions.astype(jnp.float32) * frequencies_of(rope, head_width).astype(np.float32)
  return rope.gain * jnp.cos(angles), rope.gain * jnp.sin(angles)


def rotate(x: jax.Array, tables: tuple[jax.Array, jax.Array], scale: float = 1.0) -> jax.Array:
  """Applies `rotary_tables` to x [..., T, heads, H], and multiplies it by `scale`.

  With n pairs, feature i is paired with feature i + n, and those from 2n on are not rotated.
  """
  cos, sin = (table[..., None, :] for table in tables)
  first, second, rest = jnp.split(x, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
  rotated = [first * cos - second * sin, second * cos + first * sin, rest]
  return (jnp.concatenate(rotated, axis=-1) * scale).astype(x.dtype)
