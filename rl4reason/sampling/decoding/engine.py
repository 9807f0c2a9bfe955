"""The decode engine: continuous batching of rows from one queue, over a paged KV cache."""

import collections
import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from rl4reason.models.architecture import forward_flops
from rl4reason.models.model import Model
from rl4reason.sampling.decoding.kv_cache import KVCache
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
    queued_tokens: the tokens that were sampled while other rows were waiting.
    queued_slots: `max_rows` on each shard, for every step in which rows were waiting.
    evictions: how often a row lost its cache to older ones.
    flops: those that the sampled and the prefilled tokens needed.
    seconds_waiting: the time in which the devices waited for tools, environments or agents.
  """

  tokens: int = 0
  decode_steps: int = 0
  slots: int = 0
  queued_tokens: int = 0
  queued_slots: int = 0
  evictions: int = 0
  flops: float = 0.0
  seconds_waiting: float = 0.0

  @property
  def occupancy(self) -> float:
    """Live rows over row slots, in the steps when rows were waiting. It is 1 if none ever did."""
    return self.queued_tokens / self.queued_slots if self.queued_slots else 1.0


class Engine:
  """Decodes rows a chunk at a time, and holds the weights and the cache on the devices.

  With several hosts, all make the same calls.
  """

  def __init__(
    self,
    model: Model,
    weights: WeightSource | None,
    tuning: Tuning,
    max_rows: int,
    stats: EngineStats,
  ) -> None:
    """Prepares the weights, and sizes the cache for the memory that they leave.

    Args:
      model: the policy.
      weights: if given, the rows run these in place of the model's own.
      tuning: the sizes to work in.
      max_rows: the row slots of a data shard.
      stats: the work is counted here.
    """
    self._model, self._weights, self._stats = model, weights or SharedWeights(model), stats
    self._max_rows, cache = max_rows, KVCache(model, tuning, max_rows)
    self._runner = Runner(model, tuning, cache)
    self.scheduler = Scheduler(
      list(map(Shard, cache.allocators)),
      cache.max_rows,
      cache.capacity,
      tuning.chunk_steps,
      self._weights.is_exclusive,
      has_states=bool(cache.states),
    )
    self._chunk: tuple[DecodeState, list[list[Row]], bool] | None = None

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
      self._chunk = runner.decode(weights, running, adapters), running, is_queued
    return True

  def end_chunk(self) -> list[Row]:
    """Waits for any chunk under way, hands each row its tokens, and returns those rows.

    The finished ones are parked, until the scheduler is told to resume or to remove them.
    """
    if not self._chunk:
      return []
    (state, running, is_queued), self._chunk = self._chunk, None
    state = jax.device_get(state)
    limits, drawn = state.limit.tolist(), (state.tokens, state.logprobs, state.entropy)
    tokens = seen = 0
    for shard, rows in enumerate(running):
      for index, row in enumerate(rows):
        before, at = row.length, (shard, index, slice(limits[shard][index]))
        count = row.take(*(x[at].tolist() for x in drawn))
        tokens, seen = tokens + count, seen + count * before + count * (count - 1) // 2
        if row.call.lists_alternatives and state.alternatives:
          row.alternatives += zip(*(x[at].tolist() for x in state.alternatives), strict=True)
    stats, steps = self._stats, int(np.max(state.limit))
    stats.tokens += tokens
    stats.decode_steps += steps
    stats.slots += steps * state.limit.size
    stats.flops += forward_flops(self._model.decoder.arch, tokens, seen, tokens)
    if is_queued:
      stats.queued_tokens += tokens
      stats.queued_slots += steps * len(running) * self._max_rows
    self.scheduler.park_finished()
    return [row for rows in running for row in rows]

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
