"""Lays the running rows out as arrays, and calls the sampler's programs on them.

Axis letters are those of `devices/arrays.py`.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from rl4reason.devices.mesh import put_batch
from rl4reason.models.architecture import forward_flops
from rl4reason.models.attention.packing import bucket, power_of_two
from rl4reason.models.attention.paged import PagedView, StateView
from rl4reason.models.model import Model
from rl4reason.models.vision.encoder import Tiles
from rl4reason.sampling.decoding import programs
from rl4reason.sampling.decoding.choice import Choice
from rl4reason.sampling.decoding.kv_cache import KVCache, Span
from rl4reason.sampling.decoding.lanes import MOST_DRAFTED_LANES, Plan, plain_plan
from rl4reason.sampling.decoding.programs import (
  DecodeInputs,
  DecodeState,
  PrefillInputs,
)
from rl4reason.sampling.decoding.rows import MAX_ALTERNATIVES, Row
from rl4reason.sampling.decoding.sizes import Tuning
from rl4reason.sampling.decoding.states import Move
from rl4reason.sampling.decoding.weights import SamplerWeights
from rl4reason.sampling.image_tokens import tiles_of

_MIN_ROWS = 8
# The sizes of a batch that has no `row_unit`. An accelerator computes the first as fast as one row.
_FEW_SIZES = (32, 96, 256)

Running = Sequence[Sequence[Row]]  # By shard.
Adapters = Sequence[Sequence[int]]  # For each of those rows, as `WeightSource.load` gives them.
# A state's move: the block that it goes with, whether it reads that, its source and its target.
_Move = tuple[int, bool, int, int]


class Prefill(NamedTuple):
  """All that the running rows have yet to read, as host arrays."""

  tiles: Tiles | None
  calls: list[tuple[PrefillInputs, PagedView]]
  flops: float


class _Block(NamedTuple):
  span: Span
  ids: np.ndarray
  positions: np.ndarray
  adapter: int


@dataclasses.dataclass
class Runner:
  """Runs a model's programs over one KV cache. A call returns while the devices are working."""

  model: Model
  tuning: Tuning
  cache: KVCache
  has_lanes: bool = False  # Whether the programs take plans other than the plain one.
  records_experts: bool = False
  _most_rows: int = _MIN_ROWS
  # Whether the programs include top-k and top-p. Once a row has needed them, they stay.
  _truncates: bool = False

  def prefill(self, weights: SamplerWeights, running: Running, adapters: Adapters) -> float:
    """Computes what is missing from the rows' caches, such as a prompt, and returns the FLOPs."""
    mesh, decoder, cache = self.model.mesh, self.model.decoder, self.cache
    copies = [[] if self.tuning.is_fused or cache.states else _repeats(rows) for rows in running]
    for _, (follower, start, count) in itertools.chain(*copies):
      follower.length = start + count  # It is then left out of the prefill.
    tiles, calls, flops = self.prefill_inputs(running, adapters)
    images = None
    if tiles is not None:
      given = put_batch(mesh, self.model.cached_features(tiles))
      images = programs.encode_tiles(decoder, weights.outside, given)
    program = programs.prefill if self.tuning.is_fused else programs.prefill_by_layer
    for call in calls:
      inputs, view = put_batch(mesh, call)
      x, rotary = programs.embed_given(decoder, weights.outside, inputs, images)
      cache.pools = program(decoder, weights, cache.pools, x, rotary, view, inputs.adapters)
    cache.copy(copies)
    for row in (row for rows in running for row in rows):
      assert row.cache
      row.cache.length = row.length - 1
    return flops

  def decode(
    self, weights: SamplerWeights, inputs: tuple[Any, DecodeInputs, PagedView]
  ) -> DecodeState:
    """Starts a chunk of decoding steps on `decode_inputs`, and returns the state after it."""
    cache, fixed = self.cache, (self.model.decoder, weights)
    state, *rest = put_batch(self.model.mesh, inputs)
    if self.tuning.has_device_loop(weights):
      cache.pools, state = programs.decode(*fixed, cache.pools, state, *rest)
      return state
    program = programs.decode_step if self.tuning.is_fused else programs.decode_step_by_layer
    for step in np.arange(inputs[0].limit.max(), dtype=np.int32):
      cache.pools, state = program(*fixed, step, cache.pools, state, *rest)
    return programs.on_every_host(state) if self.model.mesh.size > 1 else state

  def prefill_inputs(self, running: Running, adapters: Adapters) -> Prefill:
    """Returns the inputs of `prefill`. A row's blocks come after those of the pages it shares."""
    width = self._block_width(running)
    planned = [
      self._plan_shard(i, *x, width) for i, x in enumerate(zip(running, adapters, strict=True))
    ]
    blocks, moves = [x[0] for x in planned], [x[1] for x in planned]
    if not (sizes := self._call_sizes(max(any(moves), *map(len, blocks)), width)):
      return Prefill(None, [], 0.0)
    arch, shape = self.model.decoder.arch, (len(blocks), sum(sizes), width)
    axes = (3,) if arch.has_position_axes else ()
    ids, positions = np.zeros(shape, np.int64), np.zeros(shape + axes, np.int32)
    entries, tokens, seen = np.zeros(shape[:2], np.int32), 0, 0
    for shard, own in enumerate(blocks):
      for index, block in enumerate(own):
        _, start, count = block.span
        ids[shard, index, :count], positions[shard, index, :count] = block.ids, block.positions
        entries[shard, index] = block.adapter
        tokens, seen = tokens + count, seen + count * start + count * (count + 1) // 2
    tiles, image_index = None, None
    if (ids < 0).any():
      images = {key: x for rows in running for row in rows for key, x in row.call.images.items()}
      tiles, image_index = tiles_of(ids, images, self.model)
    inputs = PrefillInputs(np.maximum(ids, 0).astype(np.int32), positions, image_index, entries)

    calls = []
    for size, end in zip(sizes, np.cumsum(sizes), strict=True):
      part = slice(end - size, end)
      spans = [[block.span for block in own[part]] for own in blocks]
      view = self.cache.prefill_view(spans, size, width)
      if self.cache.states:
        view = dataclasses.replace(view, states=self._state_view(moves, range(end - size, end)))
      calls.append((jax.tree.map(lambda x, part=part: x[:, part], inputs), view))
    return Prefill(tiles, calls, forward_flops(arch, tokens, seen, 0))

  def decode_inputs(
    self, running: Running, adapters: Adapters, plans: Sequence[Plan] | None = None
  ) -> tuple[Any, DecodeInputs, PagedView]:
    """Returns the first `DecodeState` of a chunk and its other inputs, as host arrays.

    With `plans`, the chunk is one step of their lanes.
    """
    steps, most_steps = self.tuning.chunk_steps, 1 if plans else self.tuning.chunk_steps
    plans, draws = plans or list(map(plain_plan, running)), self.most_draws
    width = self.lanes_for(max(len(plan.lanes) for plan in plans))
    shape = len(running), draws if self.has_lanes else width
    last, positions, entries = np.zeros((3, len(running), width), np.int32)
    limit, lanes = np.zeros((2, *shape), np.int32)
    keys, counters = np.zeros((*shape, 2), np.uint32), np.zeros((*shape, 3), np.int32)
    script = np.full((*shape, steps), -1, np.int32)
    arch, ends = self.model.decoder.arch, self.model.tokenizer.stop_ids
    stop_ids = np.full((*shape, len(ends)), -1, np.int32)
    # Lanes that are not in use take a running row's temperature, so that they add no work.
    first = next(row for rows in running for row in rows).call.config.temperature
    configs = (row.call.config for rows in running for row in rows)
    self._truncates |= self.tuning.is_fused or any(x.top_k or x.top_p < 1 for x in configs)
    ones = np.ones(last.shape, np.float32)
    choice = Choice(np.float32(first) * ones, np.zeros_like(last), ones, self._truncates)

    def span(row: Row, offset: int) -> Span:
      assert row.cache
      return Span(row.cache, row.length - 1 + offset, min(most_steps, row.room))

    for shard, plan in enumerate(plans):
      adapter_of = dict(zip(running[shard], adapters[shard], strict=True))
      for index, (row, offset, token) in enumerate(plan.lanes):
        at, config = (shard, index), row.call.config
        last[at], positions[at], entries[at] = token, row.position + offset, adapter_of[row]
        choice.temperature[at], choice.top_p[at] = config.temperature, config.top_p
        choice.top_k[at] = min(config.top_k, arch.vocab_size)
      for index, (row, offset, lane) in enumerate(plan.draws):
        at, forced = (shard, index), row.script(offset + most_steps)[offset:]
        limit[at], lanes[at], keys[at] = min(most_steps, row.room), lane, row.call.key
        counters[at], script[at][: len(forced)] = row.counters(offset), forced
        stop_ids[at] = -1 if row.call.config.ignore_stop_tokens else ends
    view = self.cache.decode_view(
      [[span(*x[:2]) for x in plan.lanes] for plan in plans], width, steps
    )
    if self.has_lanes:
      stored = [[span(*x[:2]) for x in plan.draws] for plan in plans]
      view = dataclasses.replace(view, slots=self.cache.slots_of(stored, draws, steps), lanes=lanes)
    inputs = DecodeInputs(positions, entries, choice, keys, counters, script, stop_ids)
    return self._first_state(last, limit, running), inputs, view

  @property
  def most_draws(self) -> int:
    """The draws of a step that has lanes. Unused ones cost little, so there is only one size."""
    return max(bucket(self.cache.max_rows, _MIN_ROWS), 2 * MOST_DRAFTED_LANES)

  def note_rows(self, running: Running) -> None:
    """Remembers the most rows that have run at once, which bounds the size of later batches."""
    rows = max(*map(len, running), min(self.cache.expected_rows, self.cache.max_rows))
    self._most_rows = max(self._most_rows, bucket(rows, _MIN_ROWS))

  def lanes_for(self, needed: int) -> int:
    """Returns how many lanes a step computes if it needs this many."""
    most = max(self._most_rows, bucket(needed, _MIN_ROWS))
    if unit := self.tuning.row_unit:
      return min(most, bucket(needed, unit))
    most = min(max(_FEW_SIZES[0], power_of_two(most)), max(most, self.cache.max_rows))
    return min([most, *(size for size in _FEW_SIZES if size >= needed)])

  def _first_state(self, last: np.ndarray, limit: np.ndarray, running: Running) -> DecodeState:
    arch, shape = self.model.decoder.arch, (*limit.shape, self.tuning.chunk_steps)
    scores, alternatives, experts = np.zeros(shape, np.float32), None, None
    if any(row.call.lists_alternatives for rows in running for row in rows):
      listed = *shape, min(MAX_ALTERNATIVES, arch.vocab_size)
      alternatives = np.zeros(listed, np.int32), np.zeros(listed, np.float32)
    if self.records_experts and arch.experts:
      experts = np.zeros((*shape, arch.layers, arch.experts.active), np.int16)
    tokens = np.zeros(shape, np.int32)
    return DecodeState(last, limit, tokens, scores, scores, alternatives, experts)

  def _plan_shard(
    self, shard: int, rows: Sequence[Row], adapters: Sequence[int], size: int
  ) -> tuple[list[_Block], list[_Move]]:
    """Returns the blocks that a shard's rows have yet to read, and any moves of their states."""
    cache, blocks, moves = self.cache, list[_Block](), list[_Move]()
    by_row = cache.states[shard].catch_up(rows, cache.state_rows, size) if cache.states else None
    for index, (row, adapter) in enumerate(zip(rows, adapters, strict=True)):
      assert row.cache
      starts, end = range(row.cache.length, row.length - 1, size), row.length - 1
      own = by_row[index] if by_row else [Move(range(i, min(i + size, end)), 0, 0) for i in starts]
      if own:
        ids, positions = row.sequence(), row.positions()
      for tokens, source, target in own:
        if tokens:
          span = Span(row.cache, tokens.start, len(tokens))
          blocks.append(_Block(span, ids[tokens], positions[tokens], adapter))
        if by_row:
          moves.append((max(0, len(blocks) - 1), bool(tokens), source, target))
    return blocks, moves

  def _state_view(self, moves: Sequence[Sequence[_Move]], blocks: range) -> StateView:
    """Returns the moves of a call that reads these blocks. A row has at most one plain copy."""
    table = np.full((len(moves), len(blocks) + self.cache.state_rows, 3), -1, np.int32)
    for shard, own in enumerate(moves):
      for index, (block, reads, *slots) in enumerate(x for x in own if x[0] in blocks):
        table[shard, index] = block - blocks.start if reads else -1, *slots
    return StateView(moves=table)

  def _block_width(self, running: Running) -> int:
    """Returns the tokens of a prefill's block: fewer than usual if many rows read short replies."""
    usual = self.tuning.prefill_block
    missing = [[x.length - 1 - x.cache.length for x in rows if x.cache] for rows in running]

    def padded(width: int) -> int:
      blocks = max(sum(-(-count // width) for count in own) for own in missing)
      return width * sum(self._call_sizes(blocks, width))

    # Each width of a fused program would take long to compile.
    is_free = not (self.tuning.is_fused or self.cache.states)
    is_worth_it = is_free and 0 < 2 * padded(usual // 4) <= padded(usual)
    return usual // 4 if is_worth_it else usual

  def _call_sizes(self, blocks: int, width: int) -> list[int]:
    """Returns the sizes of calls that hold `blocks` blocks: large ones while they are half full."""
    small, large = (x * self.tuning.prefill_block // width for x in self.tuning.prefill_sizes)
    sizes: list[int] = []
    while (left := blocks - sum(sizes)) > 0:
      sizes.append(large if 2 * left > large else small)
    return sizes


def _repeats(rows: Sequence[Row]) -> list[tuple[Span, Span]]:
  """Returns the replies that need only be copied, each after an earlier row's equal one."""
  firsts, pairs = dict[Any, Span](), []
  for row in rows:
    cache = row.cache
    assert cache
    # Other rows may read a page of given tokens during the prefill, so it cannot wait for a copy.
    if cache.length < row.length - 1 and not any(
      x.key and x.end > cache.length for x in cache.pages
    ):
      span = Span(cache, cache.length, row.length - 1 - cache.length)
      first = firsts.setdefault((row.text, row.call.member, *row.call.images, span.start), span)
      pairs += [] if first is span else [(first, span)]
  return pairs
