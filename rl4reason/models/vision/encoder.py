"""The image encoder: Idefics3's SigLIP, Qwen2.5-VL's windowed transformer, or Qwen3-VL's.

Attention never reaches beyond a tile, which is a square crop of an image for Idefics3 and a whole
image for Qwen. Axis letters are those of `devices/arrays.py`.
"""

import functools
import math
from typing import Any

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from rl4reason.devices.arrays import Array
from rl4reason.devices.mesh import constrain
from rl4reason.models.architecture import Vision
from rl4reason.models.attention.blocks import MASKED
from rl4reason.models.attention.cached import Pair
from rl4reason.models.layers.basic import PROJECTED, Linear, RMSNorm
from rl4reason.models.layers.rotary import rotate
from rl4reason.models.precision import round_weight
from rl4reason.models.products import matmul, project

# A batch of tiles is padded to its full size, so SmolVLM's tiles of 1,024 patches go one by one.
_PATCHES_AT_ONCE, _TILES_AT_ONCE = 1024, 32
_MOST_QUERIES = 2048  # A larger tile attends in chunks of queries.
# Above this many attention scores, a CPU computes one head at a time, so that they fit its cache.
_MOST_SCORES_ON_CPU = 2**22
_ROPE_THETA = 10_000.0


@flax.struct.dataclass
class Tiles:
  """The pixels of each data shard's image tiles, cut into patches."""

  patches: Array  # uint8 [B, I, J, P, F]; tokens, and the patches of each, are in row-major order
  grids: Array  # [B, I, 2], how many rows and columns of tokens each tile has; zeros for padding


def tiles_at_once(vision: Vision, tokens: int) -> int:
  """Returns how many tiles of `tokens` tokens are encoded together. I must be a multiple of it."""
  return max(1, min(_TILES_AT_ONCE, _PATCHES_AT_ONCE // (tokens * vision.merge**2)))


class Encoder(nn.Module):
  """A vision transformer, and the connector that projects its output to the decoder's width.

  Its variables are those under "vision" in each of the model's collections.
  """

  vision: Vision
  width: int  # The decoder's width D.
  dtype: str = "float32"
  lora_scale: float = 1.0

  @nn.compact
  def __call__(self, patches: jax.Array, grids: jax.Array) -> jax.Array:
    """Returns the embeddings [I, J, D] of tiles, given patches [I, J, P, F] and grids [I, 2].

    The features of any `deep_layers` follow along the last axis.
    """
    vision, (count, tokens) = self.vision, patches.shape[:2]
    x = self._embed_patches(patches.reshape(count, -1, 3, vision.patch**2))
    rows, columns, real = _patch_coordinates(grids, tokens, vision.merge)
    if vision.family == "idefics3":
      side, init = vision.tile // vision.patch, nn.initializers.normal(1.0)
      table: Any = self.param("positions", init, (side**2, vision.width))
      cells = np.arange(side**2).reshape(-1, vision.merge, side // vision.merge, vision.merge)
      x, rotary, windows = (
        x + round_weight(table[cells.swapaxes(1, 2).ravel()], x.dtype),
        None,
        real - 1,
      )
    elif vision.family == "qwen3_vl":
      table = self.param("positions", nn.initializers.normal(1.0), (vision.table**2, vision.width))
      table = round_weight(table, x.dtype).reshape(vision.table, vision.table, -1)
      x += _interpolated(table, rows, columns, grids * vision.merge).astype(x.dtype)
      rotary, windows = _rotary(rows, columns, vision.width // vision.heads), real - 1
    else:
      rotary = _rotary(rows, columns, vision.width // vision.heads)
      windows = jnp.where(real, (rows // vision.window << 16) + columns // vision.window, -1)
    save_matmuls = jax.checkpoint_policies.save_only_these_names(PROJECTED)
    outputs: Any
    x, outputs = nn.scan(
      nn.remat(_Block, prevent_cse=False, policy=save_matmuls),
      variable_axes={"params": 0, "lora": 0},
      split_rngs={"params": True},
      in_axes=(0, nn.broadcast, nn.broadcast),
      length=vision.layers,
      metadata_params={nn.PARTITION_NAME: None},
      check_constancy_invariants=False,
    )(
      vision, self.lora_scale, name="layers"
    )(x, jnp.asarray(np.isin(np.arange(vision.layers), vision.whole_layers)), windows, rotary)
    x = _norm(vision, "final_norm")(x).reshape(count, tokens, -1)
    if vision.family == "idefics3":
      return Linear(self.width, ("embed", "mlp"), name="connector")(x)
    features = [self._merge(x, "")]
    for n, layer in enumerate(vision.deep_layers):
      deep = _norm(vision, f"deep_{n}_norm")(outputs[layer].reshape(x.shape))
      features.append(self._merge(deep, f"deep_{n}_"))
    return jnp.concatenate(features, -1)

  @nn.nowrap
  def _merge(self, x: jax.Array, prefix: str) -> jax.Array:
    """Projects the joined patches of each token to the decoder's width."""
    x = Linear(x.shape[-1], ("mlp", "embed"), True, name=f"{prefix}merger")(x)
    x = nn.gelu(x, approximate=False)
    return Linear(self.width, ("embed", "mlp"), True, name=f"{prefix}connector")(x)

  @nn.nowrap
  def _embed_patches(self, patches: jax.Array) -> jax.Array:
    """Normalises uint8 patches [I, J x P, 3, F / 3], and projects them to the encoder's width."""
    vision = self.vision
    mean, spread = (np.array(x, np.float32)[:, None] for x in (vision.mean, vision.spread))
    pixels = ((patches / 255 - mean) / spread).astype(self.dtype).reshape(*patches.shape[:2], -1)
    frames = (vision.frames,) if vision.frames else ()
    shape = (vision.width, 3, *frames, vision.patch, vision.patch)
    kernel: Any = self.param(
      "patch_weight", nn.initializers.normal(pixels.shape[-1] ** -0.5), shape
    )
    # A still image stands for identical video frames, so the kernel can be summed over them.
    kernel = kernel.sum(2) if frames else kernel
    x = project(pixels, kernel.reshape(vision.width, -1))
    if vision.family != "qwen2_5_vl":
      x += round_weight(
        self.param("patch_bias", nn.initializers.zeros, (vision.width,)), self.dtype
      )
    return constrain(x, "batch")


class _Block(nn.Module):
  vision: Vision
  lora_scale: float

  @nn.compact
  def __call__(
    self, x: jax.Array, full_attention: jax.Array, windows: jax.Array, rotary: Pair | None
  ) -> tuple[jax.Array, jax.Array | None]:
    """Runs one layer of the encoder, as the body of a scan.

    Args:
      x: the patches' activations [I, J x P, encoder width].
      full_attention: a scalar, true if this layer attends over the whole tile, ignoring windows.
      windows: [I, J x P], the id of each patch's attention window, or -1 for padding.
      rotary: the cosines and sines [I, J x P, H/2], if the family uses RoPE.
    """
    vision = self.vision
    linear = functools.partial(Linear, use_bias=True, lora_scale=self.lora_scale)
    h = _norm(vision, "attention_norm")(x)
    if vision.family == "idefics3":
      parts = [linear(vision.width, ("heads", "embed"), name=name)(h) for name in "qkv"]
    else:
      parts = jnp.split(linear(3 * vision.width, ("heads", "embed"), name="qkv")(h), 3, -1)
    q, k, v = (y.reshape(*y.shape[:2], vision.heads, -1) for y in parts)
    if rotary:
      q, k = rotate(q, rotary), rotate(k, rotary)
    attended = _attend(q, k, v, jnp.where(full_attention, jnp.minimum(windows, 0), windows))
    x += linear(vision.width, ("embed", "heads"), name="out")(attended.reshape(x.shape))

    h = _norm(vision, "mlp_norm")(x)
    up = linear(vision.mlp_width, ("mlp", "embed"), name="up")(h)
    if vision.family != "qwen2_5_vl":
      h = nn.gelu(up)
    else:
      h = nn.silu(linear(vision.mlp_width, ("mlp", "embed"), name="gate")(h)) * up
    x = constrain(x + linear(vision.width, ("embed", "mlp"), name="down")(h), "batch")
    return x, x if vision.deep_layers else None


class _LayerNorm(nn.Module):
  eps: float

  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    weight = self.param("weight", nn.initializers.ones, x.shape[-1:])
    bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
    centred = x - x.mean(-1, keepdims=True, dtype=jnp.float32)
    unit = centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + self.eps)
    return (unit * weight + bias).astype(x.dtype)


def _norm(vision: Vision, name: str) -> nn.Module:
  return (RMSNorm if vision.family == "qwen2_5_vl" else _LayerNorm)(vision.norm_eps, name=name)


def _attend(q: jax.Array, k: jax.Array, v: jax.Array, windows: jax.Array) -> jax.Array:
  """Attends among patches [I, J x P, heads, H] that have the same id in `windows` [I, J x P].

  The queries of a large tile are taken in chunks, to bound the memory of the scores.
  """

  def attend_chunk(q: jax.Array, query_windows: jax.Array) -> jax.Array:
    by_head = q.swapaxes(1, 2), k.swapaxes(1, 2), v.swapaxes(1, 2)

    def all_heads() -> jax.Array:
      return _softmax_attention(*by_head, query_windows[:, None], windows[:, None])

    def head_by_head() -> jax.Array:
      heads = [x.swapaxes(0, 1) for x in by_head]
      attend = functools.partial(
        _softmax_attention, query_windows=query_windows, key_windows=windows
      )
      return jax.lax.map(lambda x: attend(*x), heads).swapaxes(0, 1)

    if math.prod(q.shape[:3]) * k.shape[1] <= _MOST_SCORES_ON_CPU:
      return all_heads().swapaxes(1, 2)
    return jax.lax.platform_dependent(cpu=head_by_head, default=all_heads).swapaxes(1, 2)

  if (length := q.shape[1]) <= _MOST_QUERIES:
    return attend_chunk(q, windows)
  size = math.gcd(length, 256)
  chunks = [x.reshape(len(x), -1, size, *x.shape[2:]).swapaxes(0, 1) for x in (q, windows)]
  return (
    jax.lax.map(lambda x: jax.checkpoint(attend_chunk)(*x), chunks).swapaxes(0, 1).reshape(q.shape)
  )


def _softmax_attention(
  q: jax.Array, k: jax.Array, v: jax.Array, query_windows: jax.Array, key_windows: jax.Array
) -> jax.Array:
  """Attends from queries [..., T, H] to the keys [..., S, H] that share their window id."""
  scores = matmul(q, k, transpose_b=True) * q.shape[-1] ** -0.5
  mask = query_windows[..., :, None] == key_windows[..., None, :]
  return matmul(jax.nn.softmax(jnp.where(mask, scores, MASKED)), v).astype(v.dtype)


def _patch_coordinates(grids: jax.Array, tokens: int, merge: int) -> tuple[jax.Array, ...]:
  """Returns each patch's row, its column, and 1 if it is not padding. All are [I, J x P]."""
  token, patch = np.divmod(np.arange(tokens * merge**2), merge**2)
  row, column = jnp.divmod(token, jnp.maximum(grids[:, 1:], 1))
  real = (row < grids[:, :1]).astype(jnp.int32)
  return row * merge + patch // merge, column * merge + patch % merge, real


def _interpolated(table: jax.Array, rows: Any, columns: Any, sides: jax.Array) -> jax.Array:
  """Stretches a table [side, side, width] over each tile's `sides` [I, 2], corner to corner."""
  last, taps = len(table) - 1, []
  for axis, index in enumerate((rows, columns)):
    place = jnp.minimum(index * last / jnp.maximum(sides[:, axis, None] - 1, 1), last)
    low = place.astype(int)
    taps.append([(low, 1 + low - place), (jnp.minimum(low + 1, last), place - low)])
  total: Any = sum(table[i, j] * (a * b)[..., None] for i, a in taps[0] for j, b in taps[1])
  return total


def _rotary(rows: jax.Array, columns: jax.Array, head_width: int) -> Pair:
  """Returns the cosines and sines [I, J x P, H/2] of 2D RoPE: half for rows, half for columns."""
  frequencies = np.float32(_ROPE_THETA ** -(np.arange(0, head_width, 4) / head_width))
  angles = jnp.concatenate([x[..., None] * frequencies for x in (rows, columns)], -1)
  return jnp.cos(angles), jnp.sin(angles)


def encode(encoder: Encoder, variables: dict[str, Any], tiles: Tiles) -> jax.Array:
  """Encodes tiles a chunk at a time, skipping the chunks that hold only padding.

  Args:
    encoder: the module.
    variables: the whole model's collections, of which the "vision" parts are used.
    tiles: the tiles of every data shard.

  Returns:
    The embeddings [B, I x J, D].
  """
  vision_vars = {
    "params" if name == "frozen" else name: tree["vision"]
    for name, tree in variables.items()
    if "vision" in tree
  }
  shards, _, tokens = tiles.patches.shape[:3]
  size = tiles_at_once(encoder.vision, tokens)

  @jax.checkpoint
  def encode_chunk(chunk: Tiles) -> jax.Array:
    def encoded() -> jax.Array:
      inputs = (x.reshape(-1, *x.shape[2:]) for x in (chunk.patches, chunk.grids))
      output: Any = encoder.apply(vision_vars, *inputs)
      return jnp.reshape(output, (shards, size * tokens, -1))

    shape = shards, size * tokens, encoder.width * (1 + len(encoder.vision.deep_layers))
    return jax.lax.cond(chunk.grids.any(), encoded, lambda: jnp.zeros(shape, encoder.dtype))

  chunks = jax.tree.map(lambda x: x.reshape(shards, -1, size, *x.shape[2:]).swapaxes(0, 1), tiles)
  embeddings = jax.lax.map(encode_chunk, chunks).swapaxes(0, 1)
  return constrain(embeddings.reshape(shards, -1, embeddings.shape[-1]), "batch")
