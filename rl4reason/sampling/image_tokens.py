"""Images among token ids.

An image's tokens are negative ids made of its key and their places in it. So sequences with the
same image share it as they share any other prefix, and those with different images never do.
"""

import math
from collections.abc import Mapping

import numpy as np

from rl4reason.data.images import Picture
from rl4reason.models.attention.packing import Packs, bucket
from rl4reason.models.model import Model
from rl4reason.models.vision.encoder import Tiles, tiles_at_once
from rl4reason.models.vision.inputs import ImageInputs
from rl4reason.models.vision.processor import Processor

Images = Mapping[int, Picture]  # By key.

_PLACE_BITS = 17
_FREE_TURNS = 8  # Of the encoder's loop. Empty ones cost nothing, and spare shapes to compile.


def ids_of(image: Picture, processor: Processor) -> np.ndarray:
  """Returns the negative ids [tiles, tokens per tile] that stand for an image among tokens."""
  tiles, rows, columns = processor.layout(image.size)
  return ~((image.key << _PLACE_BITS) + np.arange(tiles * rows * columns).reshape(tiles, -1))


def keys_of(ids: np.ndarray) -> np.ndarray:
  """Returns the key of the image to which each negative id belongs."""
  return ~ids >> _PLACE_BITS


def positions_of(ids: np.ndarray, images: Images, model: Model) -> np.ndarray:
  """Returns a sequence's positions [T], or [T, 3] if the decoder uses time, row and column.

  In the second case, an image takes as many positions as its longer side has tokens.
  """
  if not model.decoder.arch.has_position_axes:
    return np.arange(len(ids), dtype=np.int32)
  steps, within = (ids >= 0).astype(np.int32), np.zeros((len(ids), 3), np.int32)
  for start in np.flatnonzero((ids < 0) & (_places(ids) == 0)):
    assert model.tokenizer.processor
    _, rows, columns = model.tokenizer.processor.layout(images[int(keys_of(ids[start]))].size)
    end = start + rows * columns
    within[start:end, 1:], steps[end - 1] = (
      np.argwhere(np.ones((rows, columns))),
      max(rows, columns),
    )
  return (np.cumsum(steps, dtype=np.int32) - steps)[:, None] + within


def image_inputs_of_packs(packs: Packs, images: Images, model: Model) -> ImageInputs | None:
  """Returns the image features and positions that packs need, or None if they have no image."""
  if not (packs.ids < 0).any():
    return None
  positions = packs.prefix_tree.depths
  if model.decoder.arch.has_position_axes:
    positions = np.zeros((*positions.shape, 3), np.int32)
    for b, paths in enumerate(packs.paths):
      for path in paths:
        positions[b, path] = positions_of(packs.ids[b, path], images, model)
  tiles, places = tiles_of(packs.ids, images, model)
  return ImageInputs(model.cached_features(tiles), places, positions)


def tiles_of(ids: np.ndarray, images: Images, model: Model) -> tuple[Tiles, np.ndarray]:
  """Returns the tiles of the images in `ids` [B, ...], once per shard, and each token's index."""
  processor = model.tokenizer.processor
  assert processor
  vision, keys = processor.vision, [np.unique(keys_of(x[x < 0])) for x in ids]
  layouts = {key: processor.layout(images[key].size) for own in keys for key in own}
  tokens = max(math.prod(layout[1:]) for layout in layouts.values())
  tokens = tokens if vision.tile else bucket(tokens)
  unit = tiles_at_once(vision, tokens)
  count = max(sum(layouts[key][0] for key in own) for own in keys)
  count = bucket(max(count, min(ids[0].size // tokens, _FREE_TURNS * unit)), unit, per_doubling=1)

  patches = np.zeros((len(ids), count, tokens, vision.merge**2, 3 * vision.patch**2), np.uint8)
  grids, places = np.zeros((len(ids), count, 2), np.int32), np.full(ids.shape, -1, np.int32)
  for b, own in enumerate(keys):
    starts = np.cumsum([0, *(layouts[key][0] for key in own)])
    for key, start in zip(own, starts, strict=False):
      cut = processor.patches(images[key].load())
      patches[b, start : start + len(cut), : cut.shape[1]] = cut
      grids[b, start : start + len(cut)] = layouts[key][1:]
    seen = ids[b][ids[b] < 0]
    places[b][ids[b] < 0] = starts[np.searchsorted(own, keys_of(seen))] * tokens + _places(seen)
  return Tiles(patches, grids), places


def _places(ids: np.ndarray) -> np.ndarray:
  return ~ids & (1 << _PLACE_BITS) - 1
