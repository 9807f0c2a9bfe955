"""Keeps a frozen image encoder's outputs, so that it encodes each distinct tile once.

Axis letters are those of `devices/arrays.py`.
"""

import collections
import hashlib
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from rl4reason.devices.compiling import compiled
from rl4reason.devices.mesh import constrain, put_batch
from rl4reason.models.decoder import Decoder, Variables
from rl4reason.models.vision.encoder import Tiles, tiles_at_once
from rl4reason.models.vision.inputs import encode_images

MAX_BYTES = 2**29  # On the host. That is about 7,000 tiles of SmolVLM-256M.


class FeatureCache:
  """The embeddings of the tiles that were used last, by their pixels. Every host keeps the same."""

  def __init__(self, max_bytes: int = MAX_BYTES) -> None:
    self._max_bytes, self._bytes = max_bytes, 0
    self._features = collections.OrderedDict[bytes, np.ndarray]()
    self._made_by: list[Any] = []  # The weights and the dtype that gave the features.
    self.encoded_tiles = 0

  def features(self, decoder: Decoder, frozen: Variables, mesh: Mesh, tiles: Tiles) -> np.ndarray:
    """Returns the embeddings [B, I x J, D] of tiles on the host, and encodes those that are new.

    Args:
      decoder: gives the architecture and the dtype.
      frozen: the "frozen" collection, which holds the encoder's weights.
      mesh: the devices that hold those.
      tiles: host arrays.
    """
    self._forget_if_changed([*jax.tree.leaves(frozen), np.dtype(decoder.dtype)])
    keys = {
      place: hashlib.sha1(tiles.patches[place].tobytes() + tiles.grids[place].tobytes()).digest()
      for place in zip(*np.nonzero(tiles.grids.any(-1)), strict=True)
    }
    new = {key: place for place, key in keys.items() if key not in self._features}
    self._encode(decoder, frozen, mesh, tiles, new)

    shards, count, tokens = tiles.patches.shape[:3]
    found = np.zeros((shards, count, tokens, decoder.arch.input_width), decoder.dtype)
    for place, key in keys.items():
      found[place] = self._features[key]
      self._features.move_to_end(key)
    while self._bytes > self._max_bytes:
      self._bytes -= self._features.popitem(last=False)[1].nbytes
    return found.reshape(shards, count * tokens, -1)

  def _forget_if_changed(self, made_by: list[Any]) -> None:
    if list(map(id, made_by)) != list(map(id, self._made_by)):
      self._features.clear()
      self._made_by, self._bytes = made_by, 0

  def _encode(
    self, decoder: Decoder, frozen: Variables, mesh: Mesh, tiles: Tiles, new: dict[bytes, Any]
  ) -> None:
    """Encodes in batches of one shape, so that a tile's features never depend on its company."""
    assert decoder.arch.vision
    shards, _, tokens = tiles.patches.shape[:3]
    size, keys = tiles_at_once(decoder.arch.vision, tokens), list(new)
    for start in range(0, len(keys), shards * size):
      own = keys[start : start + shards * size]
      batch = jax.tree.map(lambda x: np.zeros((shards, size, *x.shape[2:]), x.dtype), tiles)
      for number, key in enumerate(own):
        slot = divmod(number, size)
        batch.patches[slot], batch.grids[slot] = tiles.patches[new[key]], tiles.grids[new[key]]
      with jax.set_mesh(mesh):
        output = np.asarray(_encode_whole(decoder, frozen, put_batch(mesh, batch)))
      for key, features in zip(own, output.reshape(shards * size, tokens, -1), strict=False):
        self._features[key] = features.copy()
        self._bytes += features.nbytes
    self.encoded_tiles += len(keys)


@compiled(static_argnums=0)
def _encode_whole(decoder: Decoder, frozen: Variables, tiles: Tiles) -> jax.Array:
  """Returns the tiles' embeddings, with a copy of all of them on every device."""
  return constrain(encode_images(decoder, {"frozen": frozen}, tiles))
