"""Puts the embeddings of images among those of text."""

from typing import Any

import flax.struct
import jax
import jax.numpy as jnp

from rl4reason.models.decoder import Decoder, Variables
from rl4reason.models.vision.encoder import Encoder, Tiles, encode


@flax.struct.dataclass
class ImageInputs:
  """What B runs of T tokens need besides their ids, if some of them are images'."""

  tiles: Tiles
  places: Any  # [B, T], a token's place among its shard's image embeddings; -1 for text
  positions: Any  # [B, T], or [B, T, axes] for a decoder with `rope_sections`


def encode_images(decoder: Decoder, variables: Variables, tiles: Tiles) -> jax.Array:
  """The tiles' embeddings [B, I x N, D]."""
  assert decoder.arch.vision
  encoder = Encoder(decoder.arch.vision, decoder.arch.width, decoder.dtype, decoder.lora_scale)
  return encode(encoder, variables, tiles)


def with_images(text: jax.Array, seen: jax.Array, places: jax.Array) -> jax.Array:
  """Embeddings [B, ..., D] in which those at `places` [B, ...] of `seen` replace the text's."""
  taken = jax.vmap(lambda x, at: x[at])(seen, jnp.maximum(places, 0))
  return jnp.where(places[..., None] < 0, text, taken)
