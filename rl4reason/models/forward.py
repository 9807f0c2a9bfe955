"""The forward pass over packed sequences, with or without images.

Axis letters are those of `devices/arrays.py`.
"""

from typing import Any

import jax

from rl4reason.devices.arrays import Array
from rl4reason.models.attention.prefix_tree import PrefixTreeMask
from rl4reason.models.decoder import Decoder, Variables
from rl4reason.models.vision.inputs import ImageInputs, encode_images, with_images


def embed_packs(
  decoder: Decoder,
  variables: Variables,
  tokens: jax.Array,
  prefix_tree: PrefixTreeMask,
  image_inputs: ImageInputs | None,
) -> tuple[jax.Array, Array]:
  """Returns the decoder's inputs for packs. The arguments are those of `forward_packed`.

  Returns:
    The embeddings [B, 1, T, D] of text and images, and the positions [B, 1, T] or [B, 1, T, A].
  """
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
  """Runs the decoder's forward pass on packs.

  Args:
    decoder: the module.
    variables: its variable collections.
    tokens: ids [B, T].
    prefix_tree: which tokens attend to which.
    image_inputs: the packs' images, or None for text alone.

  Returns:
    The hidden states [B, T, D].
  """
  inputs = embed_packs(decoder, variables, tokens, prefix_tree, image_inputs)
  outputs: Any = decoder.apply(variables, *inputs, prefix_tree)
  return outputs[0][:, 0]
