"""The forward pass over packed sequences, with or without images."""

from typing import Any

import jax

from rl4reason.models.decoder import Decoder, Variables
from rl4reason.models.packed.prefix_tree import PrefixTreeMask
from rl4reason.models.vision.inputs import ImageInputs, encode_images, with_images


def embed_packs(
  decoder: Decoder,
  variables: Variables,
  tokens: jax.Array,
  prefix_tree: PrefixTreeMask,
  image_inputs: ImageInputs | None,
) -> tuple[jax.Array, jax.Array]:
  """The embeddings and the positions of packs, as the decoder takes them."""
  x: Any = decoder.apply(variables, tokens, method=Decoder.embed)
  if image_inputs:
    x = with_images(x, encode_images(decoder, variables, image_inputs.tiles), image_inputs.places)
  positions = image_inputs.positions if image_inputs else decoder.on_every_axis(prefix_tree.depths)
  return x[:, None], positions[:, None]


def forward_packed(
  decoder: Decoder,
  variables: Variables,
  tokens: jax.Array,
  prefix_tree: PrefixTreeMask,
  image_inputs: ImageInputs | None,
) -> jax.Array:
  """The hidden states [B, T, D] of packs."""
  inputs = embed_packs(decoder, variables, tokens, prefix_tree, image_inputs)
  outputs: Any = decoder.apply(variables, *inputs, prefix_tree)
  return outputs[0][:, 0]
