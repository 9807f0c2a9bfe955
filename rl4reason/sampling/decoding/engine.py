"""The decode engine: continuous batching of rows from one queue, over a paged KV cache."""

import collections
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from rl4reason.devices.properties import free_memory_bytes
from rl4reason.models.architecture import forward_flops
from rl4reason.models.model import Model
from rl4reason.rollouts.config import SamplingConfig
from rl4reason.runtime.defaults import is_auto
from rl4reason.runtime.errors import UserError
from rl4reason.sampling.decoding.kv_cache import KVCache
from rl4reason.sampling.decoding.lanes import Plan, Planner
from rl4reason.sampling.decoding.memory import rows_for
from rl4reason.sampling.decoding.programs import DecodeState
from rl4reason.sampling.decoding.rows import Row
from rl4reason.sampling.decoding.runner import Runner
from rl4reason.sampling.decoding.scheduler import Scheduler, Shard
from rl4reason.sampling.decoding.sizes import Tuning
from rl4reason.sampling.decoding.weights import SharedWeights, WeightSource


@dataclasses.dataclass
class EngineStats:
  """What an engine has done so far.

  Attributes:
    tokens: the tokens that were sampled.
    decode_steps: the sequential forward passes of decoding.
    slots: the rows that those passes computed, with idle ones.
    used_slots: those that gave a token. Rows that agree use one together.
    queued_tokens: the tokens that were sampled while other rows were waiting.
    queued_slots: `max_rows` on each shard, for every step in which rows were waiting.
    evictions: how often a row lost its cache to older ones.
    flops: those that the sampled and the prefilled tokens needed.
    seconds_waiting: the time in which the devices waited for tools, environments or agents.
  """

  tokens: int = 0
  decode_steps: int = 0
  slots: int = 0
  used_slots: int = 0
  queued_tokens: int = 0
  queued_slots: int = 0
  evictions: int = 0
  flops: float = 0.0
  seconds_waiting: float = 0.0

  @property
  def occupancy(self) -> float:
    """Live rows over row slots, in the steps when rows were waiting. It is 1 if none ever did."""
    return self.queued_tokens / self.queued_slots if self.queued_slots else 1.0


class _Chunk(NamedTuple):
  state: DecodeState
  running: list[list[Row]]
  plans: list[Plan] | None
  is_queued: bool  # Whether other rows were waiting.


class Engine:
  """Decodes rows a chunk at a time, and holds the weights and the cache on the devices.

  With several hosts, all make the same calls.
  """

  def __init__(
    self,
    model: Model,
    weights: WeightSource | None,
    tuning: Tuning,
    config: SamplingConfig,
    stats: EngineStats,
    records_experts: bool,
  ) -> None:
    """Prepares the weights, and sizes the cache for the memory that they leave.

    Args:
      model: the policy.
      weights: if given, the rows run these in place of the model's own.
      tuning: the sizes to work in.
      config: gives the row slots of a data shard, and the longest draft.
      stats: the work is counted here.
      records_experts: whether each token keeps the experts that its step chose.
    """
    self._model, self._weights, self._stats = model, weights or SharedWeights(model), stats
    self._max_rows = config.max_rows
    if is_auto(config.max_rows) and tuning.reads_whole_pool:
      free = free_memory_bytes(model.mesh)
      self._max_rows = rows_for(model, config, free, has_members=weights is not None)
    cache = KVCache(model, tuning, self._max_rows)
    # A recurrent state can be neither shared between lanes nor taken back after a wrong draft.
    merges = not (tuning.is_fused or cache.states)
    drafts = tuning.draft_tokens if config.draft_tokens is None else config.draft_tokens
    drafts = 0 if cache.states else drafts
    self._runner = Runner(model, tuning, cache, bool(merges or drafts), records_experts)
    self._planner = Planner(merges, drafts, self._runner.lanes_for)
    self.scheduler = Scheduler(
      list(map(Shard, cache.allocators)),
      cache.max_rows,
      cache.capacity,
      max(tuning.chunk_steps, 1 + drafts),
      self._weights.is_exclusive,
      has_states=bool(cache.states),
    )
    self._chunk: _Chunk | None = None

  def expect(self, rollouts: int) -> None:
    """Sizes the batch and the cache for all open rollouts now, so that few shapes are compiled."""
    cache = self._runner.cache
    cache.expected_rows = max(cache.expected_rows, -(-rollouts // len(cache.allocators)))

  def start_chunk(
    self, queue: collections.deque[Row], refill: Callable[[], bool], group_size: int
  ) -> bool:
    """Fills the free slots, and sets the devices decoding. Returns false if no row can run.

    Args:
      queue: the rows that have no shard yet. Those that get one are taken from it.
      refill: adds rows to an empty queue if there are more, and returns whether it has any.
      group_size: the most rows that a group has had.
    """
    scheduler, runner, evictions = self.scheduler, self._runner, self.scheduler.evictions
    scheduler.schedule(lambda: self._take_rows(queue, refill))
    self._stats.evictions += scheduler.evictions - evictions
    if not any(running := [list(shard.running) for shard in scheduler.shards]):
      return False
    is_queued = refill() or any(shard.waiting for shard in scheduler.shards)
    limits = [[(x.cache, x.length - 1 + x.room) for x in rows if x.cache] for rows in running]
    with jax.set_mesh(self._model.mesh):
      weights, adapters = self._weights.load([[x.call.member for x in rows] for rows in running])
      runner.cache.fit(limits, group_size)
      self._stats.flops += runner.prefill(weights, running, adapters)
      runner.note_rows(running)
      plans = self._planner.plan(running, runner.most_draws) if runner.has_lanes else None
      inputs = runner.decode_inputs(running, adapters, plans)
      self._chunk = _Chunk(runner.decode(weights, inputs), running, plans, is_queued)
    return True

  def end_chunk(self) -> list[Row]:
    """Waits for any chunk under way, hands each row its tokens, and returns those rows.

    The finished ones are parked, until the scheduler is told to resume or to remove them.
    """
    if not self._chunk:
      return []
    (state, running, plans, is_queued), self._chunk = self._chunk, None
    state, stats = jax.device_get(state), self._stats
    tokens, seen, computed = 0, 0, set()
    for row, at, lanes in self._standing(state, running, plans):
      if self._model.decoder.dtype == "float16" and np.isnan(state.entropy[at]).any():
        raise UserError("This model overflows in float16. Set its dtype to float32.")
      before = row.length
      count = row.take(*(x[at].tolist() for x in (state.tokens, state.logprobs, state.entropy)))
      tokens, seen = tokens + count, seen + count * before + count * (count - 1) // 2
      computed.update(lanes[:count])
      if row.call.lists_alternatives and state.alternatives:
        row.alternatives += zip(*(x[at][:count].tolist() for x in state.alternatives), strict=True)
      if state.experts is not None:
        row.experts += list(state.experts[at][:count].copy())
    steps, used = int(np.max(state.limit)), len(computed)
    stats.tokens += tokens
    stats.decode_steps += steps
    stats.slots += steps * state.last.size
    stats.used_slots += used
    stats.flops += forward_flops(self._model.decoder.arch, used, seen * used // tokens, used)
    if is_queued:
      stats.queued_tokens += min(tokens, steps * sum(map(len, running)))
      stats.queued_slots += steps * len(running) * self._max_rows
    self.scheduler.park_finished()
    return [row for rows in running for row in rows]

  def _standing(
    self, state: DecodeState, running: list[list[Row]], plans: list[Plan] | None
  ) -> Iterator[tuple[Row, Any, list[Any]]]:
    """Yields each row, the index of its new tokens in the state, and what computed each of them."""
    for shard, rows in enumerate(running):
      if not plans:
        for index, (row, limit) in enumerate(zip(rows, state.limit[shard].tolist(), strict=False)):
          yield row, (shard, index, slice(limit)), [(row, step) for step in range(limit)]
        continue
      draws, stops = plans[shard].draws, self._model.tokenizer.stop_ids
      tokens = state.tokens[shard, : len(draws), 0].tolist()
      pairs = zip(draws, tokens, strict=True)
      ends = [token in stops and not x.row.call.config.ignore_stop_tokens for x, token in pairs]
      for own in self._planner.accepted(plans[shard], tokens, ends):
        lanes = [(shard, draws[index].lane) for index in own]
        yield draws[own.start].row, (shard, slice(own.start, own.stop), 0), lanes

  def _take_rows(self, queue: collections.deque[Row], refill: Callable[[], bool]) -> list[Row]:
    """Returns rows for one shard: those of a group, which share its prompt, or of a member."""
    rows: list[Row] = []
    while refill():
      if rows:
        first, head = rows[0], queue[0]
        same_group = head.group == first.group and len(rows) < self._max_rows
        if not (
          head.call.member == first.call.member if self._weights.is_exclusive else same_group
        ):
          break
      rows.append(queue.popleft())
    return rows
