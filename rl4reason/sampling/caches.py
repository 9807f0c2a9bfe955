"""A batch's caches, which drop finished rows and grow with the rest, and a step through them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from rl4reason.models.attention import Cache, Seating
from rl4reason.models.model import Model
from rl4reason.models.unrolling import Unrolled
from rl4reason.models.vision.encoder import Tiles
from rl4reason.runtime.mesh import put_batch
from rl4reason.sampling import decoding
from rl4reason.sampling.decoding import Context, Drawn, Given, Rows, Rules, Unread
from rl4reason.sampling.image_tokens import Images, tiles_of
from rl4reason.sampling.layout import Layout
from rl4reason.sampling.packing import bucket

_PART = 32  # Tokens of a reply that are read at a time.
_LATER_UNIT = 64  # After the first turn, a cache's length is a multiple of this.


class Caches:
  """`seats` [B, N] says which of the layout's rows are held, and in what order."""

  def __init__(self, model: Model, weights: Unrolled, layout: Layout) -> None:
    """Reads the given tokens. Call `keep` before the first step."""
    self._model, self._weights, self._layout = model, weights, layout
    self._block, given = model.decoder.block(), put_batch(model.mesh, given_of(layout))
    x, rotary = self._begin_reading(*unread_of(layout, model))
    self._layers = []
    for layer in weights.layers:
      x, levels = decoding.prefill_layer(self._block, layer, x, rotary, given)
      self._layers.append(levels)
    self.seats, self.slots, self._is_first_turn = all_seats(layout), 0, True
    self._own = layout.own >= 0  # Which of the slots before this turn's hold a token.

  def keep(self, kept: np.ndarray, slots: int) -> None:
    """Holds on to the rows `kept` [B, N'] of those held now, with room for `slots` new tokens."""
    rows, given = put_batch(self._model.mesh, kept), self._own.shape[-1]
    total = given + slots if self._is_first_turn else bucket(given + slots, _LATER_UNIT)
    # A layer at a time, so that the old and the new cache never both exist in full.
    for levels in self._layers:
      levels[-1] = decoding.resize(levels[-1], rows, total)
    self._seat(np.take_along_axis(self.seats, kept, 1), total)

  def step(self, rows: Rows, rules: Rules, step: int) -> tuple[Rows, Drawn]:
    """Queues one step on the devices, without waiting for it."""
    decoder, outside = self._model.decoder, self._weights.outside
    slot = np.int32(self._own.shape[-1] + step)
    x = self._through(*decoding.begin_step(decoder, outside, *self._seating, rows, slot))
    return decoding.end_step(decoder, outside, x, rows, rules, np.int32(step))

  def extend(
    self,
    kept: np.ndarray,
    written: np.ndarray,
    replies: Mapping[tuple[int, int], tuple[np.ndarray, np.ndarray]],
    images: Images,
  ) -> None:
    """Ends a turn: closes the gaps in the rows `kept`, and reads each one's reply.

    `written` has how many of the turn's slots to keep, and `replies` the ids and their positions.
    Both go by the rows' places in the layout.
    """
    seats = np.take_along_axis(self.seats, kept, 1)
    held = np.arange(len(seats))[:, None], seats
    filled = np.concatenate([self._own, np.arange(self.slots) < written[..., None]], -1)
    counts, lengths = filled.sum(-1), np.zeros(written.shape, int)
    start, longest = int(counts[held].max()), max(len(ids) for ids, _ in replies.values())
    ids = np.zeros((*written.shape, bucket(longest, _PART)), np.int64)
    positions = np.zeros(ids.shape + next(iter(replies.values()))[1].shape[1:], np.int32)
    for place, (own, at) in replies.items():
      ids[place][: len(own)], positions[place][: len(own)], lengths[place] = own, at, len(own)

    total = bucket(start + longest + _PART, _LATER_UNIT)
    order = np.argsort(~filled[held], axis=-1, stable=True)[..., :start].astype(np.int32)
    moves = put_batch(self._model.mesh, (kept, np.pad(order, [(0, 0), (0, 0), (0, total - start)])))
    for levels in self._layers:
      levels[-1] = decoding.compact(levels[-1], *moves)
    parts = np.arange(start) < counts[..., None], np.arange(longest) < lengths[..., None]
    self._own, self._is_first_turn = np.concatenate(parts, -1), False
    self._seat(seats, total)

    tiles, places = tiles_of(ids[held], images, self._model) if (ids < 0).any() else (None, None)
    tokens = np.maximum(ids[held], 0).astype(np.int32)
    read = self._begin_reading(Unread(tokens, positions[held], places), tiles)
    for first in range(0, longest, _PART):
      inputs = read, np.int32(first), *self._seating, np.int32(start + first)
      self._through(*decoding.begin_part(_PART, *inputs))

  def _seat(self, seats: np.ndarray, total: int) -> None:
    self.seats, self.slots = seats, total - self._own.shape[-1]
    masks = masks_of(self._layout, self._own, seats, self.slots)
    self._seating = put_batch(self._model.mesh, (masks, seats))

  def _begin_reading(self, unread: Unread, tiles: Tiles | None) -> Any:
    decoder, outside = self._model.decoder, self._weights.outside
    unread, tiles = put_batch(self._model.mesh, (unread, tiles))
    seen = decoding.encode_tiles(decoder, outside, tiles) if tiles else None
    return decoding.begin_reading(decoder, outside, dataclasses.replace(unread, seen=seen))

  def _through(self, x: jax.Array, context: Context) -> jax.Array:
    for layer, levels in zip(self._weights.layers, self._layers, strict=True):
      x, levels[-1] = decoding.run_layer(self._block, layer, x, levels[:-1], levels[-1], context)
    return x


def given_of(layout: Layout) -> Given:
  return Given(layout.packs.prefix_tree, layout.levels(), layout.owners)


def unread_of(layout: Layout, model: Model) -> tuple[Unread, Tiles | None]:
  tokens, depths = layout.packs.tokens[:, None], layout.packs.prefix_tree.depths[:, None]
  if image_inputs := layout.image_inputs:
    return Unread(
      tokens, image_inputs.positions[:, None], image_inputs.places[:, None]
    ), image_inputs.tiles
  axes = len(model.decoder.arch.rope_sections)
  return Unread(tokens, depths[..., None].repeat(axes, -1) if axes else depths), None


def all_seats(layout: Layout) -> np.ndarray:
  return np.broadcast_to(np.arange(layout.open.shape[1], dtype=np.int32), layout.open.shape)


def masks_of(layout: Layout, own: np.ndarray, seats: np.ndarray, slots: int) -> list[Cache]:
  """For each level, what the rows at `seats` see of it: a cache without keys or values."""
  sitters = np.zeros(layout.open.shape, np.int32)
  np.put_along_axis(sitters, seats, np.arange(seats.shape[1]), 1)
  seating = Seating(seats, sitters.reshape(*layout.grouped.shape[:2], -1))
  groups = seats[..., None] // seating.sitters.shape[-1]
  grouped = np.take_along_axis(layout.grouped >= 0, groups, 1)
  given = np.take_along_axis(own, seats[..., None], 1)
  own = np.pad(given, [(0, 0), (0, 0), (0, slots)], constant_values=True)
  masks = [(layout.preamble >= 0, None), (grouped, seating), (own, None)]
  return [Cache(None, None, *level) for level in masks if level[0].size]
