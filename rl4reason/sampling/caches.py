"""A batch's caches, which drop finished rows and grow with the rest, and a step through them."""

import numpy as np

from rl4reason.models.attention import Cache, Seating
from rl4reason.models.model import Model
from rl4reason.models.unrolling import Unrolled
from rl4reason.runtime.mesh import put_batch
from rl4reason.sampling import decoding
from rl4reason.sampling.decoding import Drawn, Given, Rows, Rules
from rl4reason.sampling.layout import Layout


class Caches:
  """`seats` [B, N] says which of the layout's rows are held, and in what order."""

  def __init__(self, model: Model, weights: Unrolled, layout: Layout) -> None:
    """Reads the given tokens. Call `keep` before the first step."""
    self._model, self._weights, self._layout = model, weights, layout
    self._block, given = model.decoder.block(), put_batch(model.mesh, given_of(layout))
    x, rotary = decoding.begin_prefill(model.decoder, weights.outside, given)
    self._layers = []
    for layer in weights.layers:
      x, levels = decoding.prefill_layer(self._block, layer, x, rotary, given)
      self._layers.append(levels)
    self.seats, self.slots = all_seats(layout), 0

  def keep(self, kept: np.ndarray, slots: int) -> None:
    """Holds on to the rows `kept` [B, N'] of those held now, with room for `slots` new tokens."""
    rows, given = put_batch(self._model.mesh, kept), self._layout.own.shape[-1]
    # A layer at a time, so that the old and the new cache never both exist in full.
    for levels in self._layers:
      levels[-1] = decoding.resize(levels[-1], rows, given + slots)
    self.seats, self.slots = np.take_along_axis(self.seats, kept, 1), slots
    masks = masks_of(self._layout, self.seats, slots)
    self._seating = put_batch(self._model.mesh, (masks, self.seats))

  def step(self, rows: Rows, rules: Rules, step: int) -> tuple[Rows, Drawn]:
    """Queues one step on the devices, without waiting for it."""
    decoder, slot = self._model.decoder, np.int32(self._layout.own.shape[-1] + step)
    outside, layers = self._weights
    x, context = decoding.begin_step(decoder, outside, *self._seating, rows, slot)
    for layer, levels in zip(layers, self._layers, strict=True):
      x, levels[-1] = decoding.run_layer(self._block, layer, x, levels[:-1], levels[-1], context)
    return decoding.end_step(decoder, outside, x, rows, rules, np.int32(step))


def given_of(layout: Layout) -> Given:
  return Given(layout.packs.tokens, layout.packs.forest, layout.levels(), layout.owners)


def all_seats(layout: Layout) -> np.ndarray:
  return np.broadcast_to(np.arange(layout.open.shape[1], dtype=np.int32), layout.open.shape)


def masks_of(layout: Layout, seats: np.ndarray, slots: int) -> list[Cache]:
  """For each level, what the rows at `seats` see of it: a cache without keys or values."""
  sitters = np.zeros(layout.open.shape, np.int32)
  np.put_along_axis(sitters, seats, np.arange(seats.shape[1]), 1)
  seating = Seating(seats, sitters.reshape(*layout.grouped.shape[:2], -1))
  groups = seats[..., None] // seating.sitters.shape[-1]
  grouped = np.take_along_axis(layout.grouped >= 0, groups, 1)
  given = np.take_along_axis(layout.own >= 0, seats[..., None], 1)
  own = np.pad(given, [(0, 0), (0, 0), (0, slots)], constant_values=True)
  masks = [(layout.preamble >= 0, None), (grouped, seating), (own, None)]
  return [Cache(None, None, *level) for level in masks if level[0].size]
