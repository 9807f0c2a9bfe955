"""Inserts the embeddings of images among those of text.

Axis letters are those of `devices/arrays.py`.
"""

import flax.struct
import jax
import jax.numpy as jnp

from rl4reason.devices.arrays import Array
from rl4reason.models.decoder import Decoder, Variables
from rl4reason.models.vision.encoder import Encoder, Tiles, encode


@flax.struct.dataclass
class ImageInputs:
  """The inputs that packs [B, T] need besides their token ids when they contain images."""

  tiles: Tiles | Array  # The pixels, or their embeddings [B, I x J, D] if a cache had those.
  places: Array  # [B, T], each token's index into its shard's I x J image embeddings; -1 for text
  positions: Array  # [B, T] rotary positions, or [B, T, A] under multimodal RoPE


def encode_images(decoder: Decoder, variables: Variables, tiles: Tiles | Array) -> jax.Array:
  """Returns the embeddings [B, I x J, D] of `tiles`, from the image encoder if they are pixels."""
  if not isinstance(tiles, Tiles):
    return jnp.asarray(tiles)
  assert decoder.arch.vision
  encoder = Encoder(decoder.arch.vision, decoder.arch.width, decoder.dtype, decoder.lora_scale)
  return encode(encoder, variables, tiles)


def with_images(text: jax.Array, images: Array, index: Array) -> jax.Array:
  """Replaces the embeddings of image tokens with the image encoder's.

  Args:
    text: the embeddings [B, ..., D] of the token ids.
    images: the output of `encode_images`, [B, I x J, D]. It is wider if it has deep features.
    index: [B, ...], each token's index into `images`, or -1 for a text token.

  Returns:
    The embeddings [B, ..., D], as wide as `images`.
  """
  text = jnp.pad(text, [(0, 0)] * index.ndim + [(0, images.shape[-1] - text.shape[-1])])
  taken = jax.vmap(lambda x, at: x[at])(images, jnp.maximum(index, 0))
  return jnp.where(index[..., None] < 0, text, taken)
