"""Attention through cuDNN's fused kernel, over a pack and over the pages of a KV cache.

cuDNN handles only whole sequences, so each one's queries, keys and values are gathered from its
pack. Attention within a shared prefix is thus repeated for each sequence, while the rest of the
model still runs on the prefix once. Axis letters are those of `devices/arrays.py`.
"""

from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from rl4reason.devices.arrays import Array
from rl4reason.devices.properties import fastest_dtype
from rl4reason.models.attention.blocks import SAVED, Window


@flax.struct.dataclass
class Paths:
  """The indices that gather each pack's N sequences, and that put their outputs back."""

  places: Array  # [B, N, U], the index in the pack of each token of each sequence
  lengths: Array  # [B, N], each sequence's length, which is at least 1
  homes: Array  # [B, T], for each token of the pack, one of its indices into the flattened [N, U]


def supports(device: Any, head_width: int, dtype: str) -> bool:
  """Returns whether the kernel applies: it needs 16 bits, and an NVIDIA GPU from Ampere on."""
  recent = "NVIDIA" in device.device_kind and fastest_dtype(device) == "bfloat16"
  return recent and dtype != "float32" and head_width <= 128 and head_width % 8 == 0


def attend(
  q: jax.Array, k: jax.Array, v: jax.Array, paths: Paths, window: Window | None
) -> jax.Array:
  """Attends within one pack.

  Args:
    q: queries [K, T, R, H].
    k: keys [K, T, H].
    v: values [K, T, H].
    paths: the pack's sequences, without the leading axis B.
    window: how far back a query sees, if the model has sliding layers.

  Returns:
    The output [K, T, R, H].
  """
  kv_heads, size, _, width = q.shape
  real = jnp.arange(paths.places.shape[1]) < paths.lengths[:, None]
  # Padding gets an out-of-bounds index, so that whatever gradient cuDNN gives it is dropped.
  indices = jnp.where(real, paths.places, size)

  def gathered(x: jax.Array) -> jax.Array:
    return x.swapaxes(0, 1).reshape(size, -1, width).at[indices].get(mode="fill", fill_value=0)

  def attend_within(tokens: int | None) -> jax.Array:
    return jax.nn.dot_product_attention(
      *inputs,
      is_causal=True,
      query_seq_lengths=paths.lengths,
      key_value_seq_lengths=paths.lengths,
      local_window_size=None if tokens is None else (tokens - 1, 0),
      implementation="cudnn",
    )

  inputs = list(map(gathered, (q, k, v)))
  if window and window.size < paths.places.shape[1]:
    out = jax.lax.cond(
      window.applies, lambda: attend_within(window.size), lambda: attend_within(None)
    )
  else:
    out = attend_within(None)
  out = out.reshape(-1, kv_heads, *q.shape[2:])[paths.homes]
  return checkpoint_name(out, SAVED).swapaxes(0, 1)


def attend_to_pages(
  q: jax.Array, k: jax.Array, v: jax.Array, counts: jax.Array
) -> tuple[jax.Array, jax.Array]:
  """Attends to each page by itself, and reads no key or value beyond those in use.

  Args:
    q: queries [K, P, R, H].
    k: keys [K, P, S, H].
    v: values [K, P, S, H].
    counts: [P], how many of a page's tokens its queries see. It is at least 1.

  Returns:
    The outputs [K, P, R, H], and the logarithms [K, P, R] of the softmax's denominators.
  """
  # The public function would round those logarithms to 16 bits.
  from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

  lengths = jnp.tile(counts.astype(jnp.int32), len(q))
  queries, keys, values = (x.reshape(-1, x.shape[2], 1, x.shape[3]) for x in (q, k, v))
  out, log_totals = dot_product_attention(
    queries,
    keys,
    values,
    q_seqlen=jnp.full_like(lengths, q.shape[2]),
    kv_seqlen=lengths,
    scale=q.shape[-1] ** -0.5,
    mask_type=MaskType.PADDING,
    return_residual=True,
  )
  return out.reshape(q.shape), log_totals.reshape(q.shape[:3])
