"""The small networks that the world model and the agents are built from."""

import functools
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from rl4reason.models.architecture import Architecture, Rope
from rl4reason.models.attention.cached import Pair
from rl4reason.models.decoder import Block
from rl4reason.models.layers.basic import Linear, RMSNorm
from rl4reason.models.layers.rotary import rotary_tables

_EPS = 1e-4
_CONVOLUTIONS = 4
_ROPE_THETA = 100.0  # Histories are at most a window long.


class MLP(nn.Module):
  """Hidden layers with RMSNorm and ReLU, followed by a linear output."""

  width: int
  layers: int
  outputs: int
  silent: bool = False  # Starts with all outputs at zero.

  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    for _ in range(self.layers):
      x = nn.relu(RMSNorm(_EPS)(Linear(self.width, ("mlp", "embed"), use_bias=True)(x)))
    return Linear(self.outputs, ("embed", "mlp"), use_bias=True, silent=self.silent)(x)


class ImageEncoder(nn.Module):
  """Maps images [..., H, W, C] to vectors [..., outputs] with strided convolutions."""

  channels: int
  outputs: int

  @nn.compact
  def __call__(self, images: jax.Array) -> jax.Array:
    x = images.reshape(-1, *images.shape[-3:])
    for level in range(_CONVOLUTIONS):
      x = nn.relu(RMSNorm(_EPS)(nn.Conv(self.channels << level, (4, 4), strides=2)(x)))
    return MLP(0, 0, self.outputs)(x.reshape(*images.shape[:-3], -1))


class ImageDecoder(nn.Module):
  """Maps latents to images of `shape`, doubling the resolution at each convolution."""

  channels: int
  shape: tuple[int, ...]

  @nn.compact
  def __call__(self, latents: jax.Array) -> jax.Array:
    *sides, colours = self.shape
    widths = [self.channels << level for level in reversed(range(_CONVOLUTIONS))]
    seed = (*(side >> _CONVOLUTIONS for side in sides), widths[0])
    x = MLP(0, 0, math.prod(seed))(latents).reshape(-1, *seed)
    for width in (*widths[1:], colours):
      # If the convolution pads for itself, a CPU takes ten times as long over its gradient.
      x = jnp.pad(nn.relu(RMSNorm(_EPS)(x)), [(0, 0), (1, 1), (1, 1), (0, 0)])
      x = _doubled(nn.Conv(4 * width, (2, 2), padding="VALID")(x))
    return x.reshape(*latents.shape[:-1], *self.shape)


def _doubled(x: jax.Array) -> jax.Array:
  """Spreads [B, H + 1, W + 1, 4 C] over [B, 2 H, 2 W, C].

  After a 2 x 2 convolution, that is a transposed one of kernel 4 and stride 2, without the zeros
  that a CPU would multiply by.
  """
  rows, height, width, _ = x.shape
  x = x.reshape(rows, height, width, 2, 2, -1).swapaxes(2, 3)
  return x.reshape(rows, 2 * height, 2 * width, -1)[:, 1:-1, 1:-1]


class Transformer(nn.Module):
  """The language models' blocks, over steps of an episode in place of tokens."""

  width: int
  layers: int
  heads: int

  @nn.compact
  def __call__(
    self, inputs: jax.Array, sees: jax.Array, cache: list[Pair] | None = None, slot: Any = None
  ) -> tuple[jax.Array, list[Pair]]:
    """Outputs [B, T, width] and each layer's keys and values. `sees` is [B, T, keys].

    With a `cache`, one step reads what it `sees` of that, and itself. It is then written at `slot`,
    and the whole cache is returned.
    """
    width, heads = self.width, self.heads
    sizes = width, width, self.layers, heads, heads, width // heads
    arch = Architecture(0, *sizes, context=0)
    with jax.ensure_compile_time_eval():  # Or a CPU would take a sine for every term of a score.
      rotary: Any = rotary_tables(jnp.arange(sees.shape[-1]), Rope(_ROPE_THETA), arch.head_width)
    masks: list[Any] = [sees[:, None]]
    if cache:
      rotary = jax.tree.map(lambda table: jax.lax.dynamic_slice_in_dim(table, slot, 1), rotary)
      masks.append(jnp.ones((len(inputs), 1, 1, 1), bool))
    x, pairs = RMSNorm(_EPS)(MLP(0, 0, width)(inputs))[:, None], []
    for layer in range(self.layers):
      x, pair = Block(arch, lora_scale=1.0)(x, [cache[layer]] if cache else [], masks, rotary)
      pairs.append(pair)
    if cache:  # Written before it is read, the cache would be copied for each reader.
      put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=slot, axis=-2)
      pairs = jax.tree.map(put, cache, pairs)
    return RMSNorm(_EPS)(x[:, 0]), pairs


def causal_within(episodes: jax.Array) -> jax.Array:
  """Returns a causal attention mask [B, T, T] that stays within each step's own episode."""
  same = episodes[:, :, None] == episodes[:, None]
  return same & jnp.tri(episodes.shape[1], dtype=bool)
