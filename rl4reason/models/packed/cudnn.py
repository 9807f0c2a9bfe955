"""Packed attention through cuDNN's fused causal kernel.

cuDNN knows only whole sequences, so each one's queries, keys and values are gathered from the pack.
A shared prefix is thus attended within once per sequence; all else in the model runs on it once.
"""

from typing import Any, Literal

import flax.struct
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from rl4reason.models.packed.blocks import SAVED


@flax.struct.dataclass
class Paths:
  """N sequences of at most L tokens."""

  places: Any  # [N, L], where in the pack each token lies
  lengths: Any  # [N], at least 1
  homes: Any  # [T], for each token of the pack one of its places in the flattened [N, L]


def supports(device: Any, head_width: int, dtype: str) -> bool:
  """It takes an Ampere or later NVIDIA card, and half precision."""
  recent = "NVIDIA" in device.device_kind and float(device.compute_capability) >= 8
  return recent and dtype == "bfloat16" and head_width <= 128 and head_width % 8 == 0


def attend(q: jax.Array, k: jax.Array, v: jax.Array, paths: Paths) -> jax.Array:
  """Queries [K, T, R, H] over keys and values [K, T, H]."""
  kv_heads, size, _, width = q.shape
  real = jnp.arange(paths.places.shape[1]) < paths.lengths[:, None]
  # Padding is out of bounds, so that what cuDNN leaves in its gradient is dropped.
  places = jnp.where(real, paths.places, size)

  def gathered(x: jax.Array) -> jax.Array:
    return x.swapaxes(0, 1).reshape(size, -1, width).at[places].get(mode="fill", fill_value=0)

  # Without a GPU, XLA's version of the same call lets this layout be tested.
  backend: Literal["cudnn", "xla"] = "cudnn" if jax.default_backend() == "gpu" else "xla"
  out = jax.nn.dot_product_attention(
    *map(gathered, (q, k, v)),
    is_causal=True,
    query_seq_lengths=paths.lengths,
    key_value_seq_lengths=paths.lengths,
    implementation=backend,
  )
  out = out.reshape(-1, kv_heads, *q.shape[2:])[paths.homes]
  return checkpoint_name(out, SAVED).swapaxes(0, 1)
