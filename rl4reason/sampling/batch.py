"""Groups that are decoded together, turn by turn. Arrays are [B, P x G, ...], by `layout.seat`."""

import bisect
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from rl4reason.models.cost import forward_flops, tokens_worth
from rl4reason.models.model import Model
from rl4reason.models.tokenizer import Tokenizer
from rl4reason.models.unrolling import Unrolled
from rl4reason.rollouts.groups import Group, Partner, Rollout, TokenSource, images_in
from rl4reason.rollouts.responses import Finish
from rl4reason.rollouts.sampling_config import SamplingConfig
from rl4reason.runtime.arrays import Array
from rl4reason.runtime.mesh import put_batch
from rl4reason.sampling.caches import Caches
from rl4reason.sampling.decoding import Drawn, Rows, Rules
from rl4reason.sampling.image_tokens import positions_of
from rl4reason.sampling.layout import Layout, seat
from rl4reason.sampling.packing import bucket, common_length

_STEPS_PER_VISIT = 4  # The host looks for stop strings, drops finished rows, and hears signals.
# Every shape of cache is compiled. So rows are dropped and slots added in steps of at least these,
_ROW_UNIT, SLOT_UNIT = 8, 32
_WORTH_A_SHAPE = 5e8  # and of at least this much arithmetic for each token.

Place = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Sampled:
  groups: list[Group]
  tokens: int = 0  # How many were sampled.
  slots: int = 0  # Rows times steps that were decoded for them, idle ones included.
  flops: float = 0.0  # Needed by the decoder for them and for what they were given.


@dataclasses.dataclass
class _Row:
  group: Group
  rollout: Rollout
  partner: Partner | None
  given: int  # The rollout's length before anything was drawn.
  drawn: int = 0

  def sequence(self) -> np.ndarray:
    return np.concatenate([self.group.prompt, self.rollout.tokens])


def first_rows(layout: Layout) -> Rows:
  """With all but their last tokens yet to be filled in."""
  numbers, script = (np.zeros((*layout.open.shape, n), np.int32) for n in (2, _STEPS_PER_VISIT))
  before, shift = np.zeros((2, *layout.open.shape), np.int32)
  return Rows(layout.last.copy(), layout.open.copy(), numbers, script, before, shift)


class Batch:
  """All rows end a turn before any begins the next, so that replies are read together."""

  def __init__(
    self,
    model: Model,
    weights: Unrolled,
    groups: Sequence[Group],
    numbers: Sequence[int],
    layout: Layout,
    config: SamplingConfig,
  ) -> None:
    self._model, self._groups, self._config = model, groups, config
    self._shape = (*layout.grouped.shape[:2], layout.own.shape[1] // layout.grouped.shape[1])
    self._caches, self._rows = Caches(model, weights, layout), first_rows(layout)
    self._shards = np.arange(self._shape[0])[:, None]
    self._row_unit = max(_ROW_UNIT, tokens_worth(model.decoder.arch, _WORTH_A_SHAPE))
    self._read, self._seen, self._decoded = layout.packs.count, layout.packs.seen, 0
    self._all: dict[Place, _Row] = {}
    for index, (number, group) in enumerate(zip(numbers, groups, strict=True)):
      for g, rollout in enumerate(group.rollouts):
        place, partner = seat(index, g, self._shape), group.partner if not rollout.finish else None
        self._rows.numbers[place] = number, g
        self._all[place] = _Row(group, rollout, partner() if partner else None, len(rollout.tokens))

  def finish(self, rules: Rules) -> Sampled:
    while playing := {at: row for at, row in self._all.items() if row.rollout.finish is None}:
      turn = self._begin_turn(playing)
      self._decode(turn, rules, keeps_rows=any(row.partner for row in playing.values()))
      self._extend({at: self._end_turn(row, turn.rollout(at)) for at, row in playing.items()})
    groups = []
    for index, group in enumerate(self._groups):
      places = (seat(index, g, self._shape) for g in range(len(group.rollouts)))
      rollouts = tuple(self._all[place].rollout for place in places)
      groups.append(dataclasses.replace(group, rollouts=rollouts))
    tokens = sum(row.drawn for row in self._all.values())
    flops = forward_flops(self._model.decoder.arch, self._read + tokens, self._seen, tokens)
    return Sampled(groups, tokens, self._decoded, flops)

  def _room(self, row: _Row, rollout: Rollout) -> int:
    """How many tokens the row may draw in a turn that follows `rollout`."""
    config, length = self._config, len(row.group.prompt) + len(rollout.tokens)
    if len(rollout.tokens) - row.given - row.drawn > config.max_observation_tokens:
      return 0
    left = config.max_new_tokens - row.drawn
    return min(left, config.max_turn_tokens or left, self._model.decoder.arch.context - length)

  def _begin_turn(self, playing: dict[Place, _Row]) -> "_Turn":
    rows, rooms = self._rows, np.zeros(self._rows.live.shape, int)
    for place, row in playing.items():
      rooms[place] = self._room(row, row.rollout)
    turn = _Turn(rooms, self._config, self._model.tokenizer)
    rows.live[:] = rooms > 0
    for place, row in playing.items():
      length, sequence = len(row.rollout.tokens), row.sequence()
      ahead = row.group.script[length:][: rooms[place]]
      turn.script[place][: len(ahead)] = ahead
      rows.last[place], rows.before[place] = sequence[-1], length - row.given
      if self._model.decoder.arch.rope_sections:
        rows.shift[place] = self._positions(row)[-1, 0] - (len(sequence) - 1)
    return turn

  def _decode(self, turn: "_Turn", rules: Rules, *, keeps_rows: bool) -> None:
    """A row that may be answered needs its cache again, so then none is dropped."""
    caches = self._caches
    for start in range(0, turn.limit, _STEPS_PER_VISIT):
      live = self._rows.live[self._shards, caches.seats]
      if not live.any():
        break
      end = min(start + _STEPS_PER_VISIT, turn.limit)
      kept = self._kept(live | keeps_rows)
      if kept.shape != live.shape or end > caches.slots:
        caches.keep(kept, max(caches.slots, min(turn.limit, bucket(end, SLOT_UNIT))))
      held, steps = (self._shards, caches.seats), []
      self._rows.script[:] = turn.script[..., start : start + _STEPS_PER_VISIT]
      rows = put_batch(self._model.mesh, jax.tree.map(lambda x, held=held: x[held], self._rows))
      for step in range(start, end):
        rows, drawn = caches.step(rows, rules, step)
        steps.append(drawn)
      drawn = jax.tree.map(lambda *xs: np.stack(xs, -1), *jax.device_get(steps))
      self._decoded += drawn.tokens.size
      self._rows.last[held] = drawn.tokens[..., -1]
      self._rows.live[turn.take(drawn, held, start, self._rows.live, rules.stop_ids)] = False

  def _kept(self, wanted: Array) -> np.ndarray:
    count = min(wanted.shape[1], bucket(int(wanted.sum(1).max()), self._row_unit))
    return np.argsort(~wanted, axis=1, stable=True)[:, :count].astype(np.int32)

  def _end_turn(self, row: _Row, new: Rollout) -> tuple[int, int]:
    """Returns where in the row's sequence the turn's cache starts, and where it stays valid to."""
    start, count = len(row.group.prompt) + len(row.rollout.tokens), len(new.tokens)
    self._seen += count * start + count * (count - 1) // 2
    row.drawn += count
    row.rollout = ended = row.rollout.then(new)
    if row.partner:
      row.rollout = answered = row.partner(ended)
      if answered.finish is None and self._room(row, answered) < 1:
        row.rollout = dataclasses.replace(ended, finish="length", environment=answered.environment)
    same = common_length(ended.tokens[:-1], row.rollout.tokens[:-1])
    return start - 1, max(start - 1, len(row.group.prompt) + same)

  def _extend(self, spans: dict[Place, tuple[int, int]]) -> None:
    """Drops the rows that have ended, and lets the others read what their partners added."""
    going = {at: self._all[at] for at in spans if self._all[at].rollout.finish is None}
    if not going:
      return
    is_going, written = np.zeros(self._rows.live.shape, bool), np.zeros(self._rows.live.shape, int)
    unread = {}
    for place, row in going.items():
      start, end = spans[place]
      is_going[place], written[place] = True, end - start
      unread[place] = row.sequence()[end:-1], self._positions(row)[end:-1]
      count = len(unread[place][0])
      self._read += count
      self._seen += count * end + count * (count + 1) // 2
    images = {k: x for row in going.values() for k, x in row.rollout.images.items()}
    self._caches.extend(
      self._kept(is_going[self._shards, self._caches.seats]), written, unread, images
    )

  def _positions(self, row: _Row) -> np.ndarray:
    images = images_in([dataclasses.replace(row.group, rollouts=(row.rollout,))])
    return positions_of(row.sequence(), images, self._model)


class _Turn:
  """What the rows draw in one turn. `rooms` says how much each may."""

  def __init__(self, rooms: np.ndarray, config: SamplingConfig, tokenizer: Tokenizer) -> None:
    self._rooms, self._config, self._tokenizer = rooms, config, tokenizer
    self.limit = int(rooms.max())
    self.script = np.full((*rooms.shape, self.limit + _STEPS_PER_VISIT), -1, np.int32)
    slots = (*rooms.shape, self.limit)
    self._drawn = Drawn(*(np.zeros(slots, x) for x in (np.int32, np.float32, np.float32, bool)))
    self._finishes: dict[Place, Finish] = {}

  def take(self, new: Drawn, held: Any, step: int, live: Array, stop_ids: Array) -> np.ndarray:
    """Stores the tokens since `step`, and returns which rows have ended."""
    drawn, end = self._drawn, step + new.tokens.shape[-1]
    new = dataclasses.replace(
      new, real=new.real & (np.arange(step, end) < self._rooms[held][..., None])
    )
    for stored, part in zip(jax.tree.leaves(drawn), jax.tree.leaves(new), strict=True):
      stored[(*held, slice(step, end))] = part
    stopped = np.zeros_like(live)
    stopped[held] = (np.isin(new.tokens, stop_ids) & new.real).any(-1)
    self._finishes |= dict.fromkeys(zip(*np.nonzero(stopped), strict=True), "stop_token")
    for place in zip(*np.nonzero(live), strict=True) if self._config.stop else ():
      tokens = np.asarray(drawn.tokens[place][: drawn.real[place].sum()])
      if cut := _stop_string_end(tokens, step, self._config, self._tokenizer):
        drawn.real[place][cut:], stopped[place], self._finishes[place] = False, True, "stop_string"
    return stopped | (self._rooms <= end)

  def rollout(self, place: Place) -> Rollout:
    drawn: Any = self._drawn  # On the host, every field is a NumPy array.
    kept = (*place, slice(int(drawn.real[place].sum())))
    own = self.script[kept] < 0
    source = np.where(own, np.int8(TokenSource.POLICY), np.int8(TokenSource.OBSERVATION))
    scores = drawn.logprobs[kept] * own, drawn.entropy[kept] * own
    return Rollout(drawn.tokens[kept], source, *scores, self._finishes.get(place, "length"))


def _stop_string_end(
  tokens: np.ndarray, searched: int, config: SamplingConfig, tokenizer: Tokenizer
) -> int | None:
  """How many of `tokens` it takes to complete a stop string; the first `searched` hold none.

  Text is searched, not ids, since one string can be tokenised in many ways.
  """
  # A token holds at least a byte, so a string that ends in the new tokens starts after this.
  start = max(0, searched - max(len(stop.encode()) for stop in config.stop))

  def stopped(end: int) -> bool:
    text = tokenizer.decode(tokens[start:end])
    return any(stop in text for stop in config.stop)

  if not stopped(len(tokens)):
    return None
  return bisect.bisect_left(range(len(tokens)), True, lo=searched, key=stopped)
