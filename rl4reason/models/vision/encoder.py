"""The one image encoder: Idefics3's SigLIP and connector, or Qwen2.5-VL's windowed transformer.

A tile is what attention spans: a square part of an image for Idefics3, a whole image for Qwen.
Axes: B data shards, I tiles, N tokens of a tile, M patches of a token, P values of a patch.
"""

import functools
import math
from typing import Any

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from rl4reason.models.architecture import Vision
from rl4reason.models.attention import Pair
from rl4reason.models.cpu_ops import in_float32, project
from rl4reason.models.layers import Linear, RMSNorm, rotate
from rl4reason.models.packed.blocks import MASKED
from rl4reason.runtime.mesh import constrain

_PATCHES_AT_ONCE, _TILES_AT_ONCE = 2048, 32
_ROPE_THETA = 10_000.0


@flax.struct.dataclass
class Tiles:
  patches: Any  # uint8 [B, I, N, M, P]; tokens and their patches both go row by row
  grids: Any  # [B, I, 2], a tile's rows and columns of tokens; zeros for padding


def tiles_at_once(vision: Vision, tokens: int) -> int:
  """For tiles of so many tokens. I is a multiple of this."""
  return max(1, min(_TILES_AT_ONCE, _PATCHES_AT_ONCE // (tokens * vision.merge**2)))


class Encoder(nn.Module):
  """Its variables are those under "vision" in each of the model's collections."""

  vision: Vision
  width: int  # The decoder's.
  dtype: str = "float32"
  lora_scale: float = 1.0

  @nn.compact
  def __call__(self, patches: jax.Array, grids: jax.Array) -> jax.Array:
    """Embeddings [tiles, N, D] of patches [tiles, N, M, P]."""
    vision, (count, tokens) = self.vision, patches.shape[:2]
    x = self._embedded(patches.reshape(count, -1, 3, vision.patch**2))
    rows, columns, real = _places(grids, tokens, vision.merge)
    if vision.family == "idefics3":
      side, init = vision.tile // vision.patch, nn.initializers.normal(1.0)
      table: Any = self.param("positions", init, (side**2, vision.width))
      cells = np.arange(side**2).reshape(-1, vision.merge, side // vision.merge, vision.merge)
      x, rotary, windows = x + table[cells.swapaxes(1, 2).ravel()].astype(x.dtype), None, real - 1
    else:
      rotary = _rotary(rows, columns, vision.width // vision.heads)
      windows = jnp.where(real, (rows // vision.window << 16) + columns // vision.window, -1)
    products = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
    x, _ = nn.scan(
      nn.remat(_Block, prevent_cse=False, policy=products),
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
    x = nn.gelu(Linear(x.shape[-1], ("mlp", "embed"), True, name="merger")(x), approximate=False)
    return Linear(self.width, ("embed", "mlp"), True, name="connector")(x)

  @nn.nowrap
  def _embedded(self, patches: jax.Array) -> jax.Array:
    vision = self.vision
    mean, spread = (np.array(x, np.float32)[:, None] for x in (vision.mean, vision.spread))
    pixels = ((patches / 255 - mean) / spread).astype(self.dtype).reshape(*patches.shape[:2], -1)
    frames = (vision.frames,) if vision.frames else ()
    shape = (vision.width, 3, *frames, vision.patch, vision.patch)
    kernel: Any = self.param(
      "patch_weight", nn.initializers.normal(pixels.shape[-1] ** -0.5), shape
    )
    # A still image is that many equal frames.
    kernel = kernel.sum(2) if frames else kernel
    x = project(pixels, kernel.reshape(vision.width, -1).astype(self.dtype))
    if vision.family == "idefics3":
      x += self.param("patch_bias", nn.initializers.zeros, (vision.width,)).astype(self.dtype)
    return constrain(x, "batch")


class _Block(nn.Module):
  vision: Vision
  lora_scale: float

  @nn.compact
  def __call__(
    self, x: jax.Array, whole: jax.Array, windows: jax.Array, rotary: Pair | None
  ) -> tuple[jax.Array, None]:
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
    mixed = _attend(q, k, v, jnp.where(whole, jnp.minimum(windows, 0), windows))
    x += linear(vision.width, ("embed", "heads"), name="out")(mixed.reshape(x.shape))

    h = _norm(vision, "mlp_norm")(x)
    up = linear(vision.mlp_width, ("mlp", "embed"), name="up")(h)
    if vision.family == "idefics3":
      h = nn.gelu(up)
    else:
      h = nn.silu(linear(vision.mlp_width, ("mlp", "embed"), name="gate")(h)) * up
    return constrain(x + linear(vision.width, ("embed", "mlp"), name="down")(h), "batch"), None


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
  return (_LayerNorm if vision.family == "idefics3" else RMSNorm)(vision.norm_eps, name=name)


def _attend(q: jax.Array, k: jax.Array, v: jax.Array, windows: jax.Array) -> jax.Array:
  """Patches [tiles, S, heads, H] see those of their own window. A long tile's take turns."""

  def some(q: jax.Array, own: jax.Array) -> jax.Array:
    scores = (
      in_float32(functools.partial(jnp.einsum, "iqnh,iknh->inqk"), q, k) * q.shape[-1] ** -0.5
    )
    sees = own[:, None, :, None] == windows[:, None, None]
    weights = jax.nn.softmax(jnp.where(sees, scores, MASKED)).astype(v.dtype)
    return jnp.einsum("inqk,iknh->iqnh", weights, v)

  if (length := q.shape[1]) <= _PATCHES_AT_ONCE:
    return some(q, windows)
  size = math.gcd(length, 256)
  turns = [x.reshape(len(x), -1, size, *x.shape[2:]).swapaxes(0, 1) for x in (q, windows)]
  return jax.lax.map(lambda x: jax.checkpoint(some)(*x), turns).swapaxes(0, 1).reshape(q.shape)


def _places(grids: jax.Array, tokens: int, merge: int) -> tuple[jax.Array, ...]:
  """Each patch's row and column in its tile, and 1 unless it is padding. All are [tiles, N x M]."""
  token, patch = np.divmod(np.arange(tokens * merge**2), merge**2)
  row, column = jnp.divmod(token, jnp.maximum(grids[:, 1:], 1))
  real = (row < grids[:, :1]).astype(jnp.int32)
  return row * merge + patch // merge, column * merge + patch % merge, real


def _rotary(rows: jax.Array, columns: jax.Array, head_width: int) -> Pair:
  frequencies = np.float32(_ROPE_THETA ** -(np.arange(0, head_width, 4) / head_width))
  angles = jnp.concatenate([x[..., None] * frequencies for x in (rows, columns)], -1)
  return jnp.cos(angles), jnp.sin(angles)


def encode(encoder: Encoder, variables: dict[str, Any], tiles: Tiles) -> jax.Array:
  """The embeddings [B, I x N, D] of all tiles, a few at a time. Padding costs nothing."""
  own = {
    "params" if name == "frozen" else name: tree["vision"]
    for name, tree in variables.items()
    if "vision" in tree
  }
  shards, _, tokens = tiles.patches.shape[:3]
  size = tiles_at_once(encoder.vision, tokens)

  @jax.checkpoint
  def some(part: Tiles) -> jax.Array:
    def encoded() -> jax.Array:
      inputs = (x.reshape(-1, *x.shape[2:]) for x in (part.patches, part.grids))
      return jnp.reshape(encoder.apply(own, *inputs), (shards, size * tokens, -1))  # type: ignore[arg-type]

    shape = shards, size * tokens, encoder.width
    return jax.lax.cond(part.grids.any(), encoded, lambda: jnp.zeros(shape, encoder.dtype))

  parts = jax.tree.map(lambda x: x.reshape(shards, -1, size, *x.shape[2:]).swapaxes(0, 1), tiles)
  found = jax.lax.map(some, parts).swapaxes(0, 1)
  return constrain(found.reshape(shards, -1, encoder.width), "batch")
