"""The decode engine: continuous batching of rows from one queue, over a paged KV cache."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator

import jax
import numpy as np

from rl4reason.models.architecture import forward_flops
from rl4reason.models.model import Model
from rl4reason.rollouts.config import SamplingConfig
from rl4reason.rollouts.groups import Group, Rollout
from rl4reason.runtime import hosts
from rl4reason.sampling.decoding.kv_cache import KVCache
from rl4reason.sampling.decoding.programs import DecodeState
from rl4reason.sampling.decoding.rows import Request, Row, rows_of
from rl4reason.sampling.decoding.runner import Runner
from rl4reason.sampling.decoding.scheduler import Scheduler, Shard
from rl4reason.sampling.decoding.sizes import Tuning, tuning_for
from rl4reason.sampling.decoding.weights import SharedWeights, WeightSource

Finished = tuple[Request, Group]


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
  """

  tokens: int = 0
  decode_steps: int = 0
  slots: int = 0
  queued_tokens: int = 0
  queued_slots: int = 0
  evictions: int = 0
  flops: float = 0.0

  @property
  def occupancy(self) -> float:
    """Live rows over row slots, in the steps when rows were waiting. It is 1 if none ever did."""
    return self.queued_tokens / self.queued_slots if self.queued_slots else 1.0


class Engine:
  """Finishes groups in the order in which they are submitted, refilling slots as rows end.

  With several hosts, all submit the same requests, and all get every finished group.
  """

  def __init__(
    self,
    model: Model,
    config: SamplingConfig,
    weights: WeightSource | None = None,
    tuning: Tuning | None = None,
  ) -> None:
    """Makes an engine with an empty queue. Nothing is put on the devices until a row needs it.

    Args:
      model: the policy.
      config: the temperature and the limits.
      weights: if given, the rows run these in place of the model's own.
      tuning: by default, the one that suits the devices.
    """
    self._model, self._config, self._weights = model, config, weights
    self._tuning = tuning or tuning_for(model, config.max_new_tokens)
    self._requests: collections.deque[Iterator[Request]] = collections.deque()
    self._queue: collections.deque[Row] = collections.deque()  # Rows that have no shard yet.
    self._rollouts: dict[Request, list[Rollout]] = {}  # Of the requests that are under way.
    self._finished: list[Finished] = []
    self._group_size = 1
    self.stats = EngineStats()

  def submit(self, requests: Iterable[Request]) -> None:
    """Adds requests to the queue, also during `run`. An iterator is read only as slots come free.

    Their groups must pass `sampler.check_fits`.
    """
    self._requests.append(iter(requests))

  def run(self) -> Iterator[list[Finished]]:
    """Samples until the queue is empty, and yields the groups that have finished, a few at a time.

    The devices decode the next chunk while the caller handles what was yielded. With several
    hosts, a yield waits for a group for each of them, so that all have one to grade.
    """
    while not self._fill_queue():
      if not self._finished:
        return
      yield self._pop_finished()
    weights = self._weights or SharedWeights(self._model)
    cache = KVCache(self._model, self._tuning, self._config.max_rows)
    runner = Runner(self._model, self._config, self._tuning, cache)
    scheduler = Scheduler(
      list(map(Shard, cache.allocators)),
      cache.max_rows,
      cache.capacity,
      self._tuning.chunk_steps,
      weights.is_exclusive,
    )
    while True:
      scheduler.schedule(self._take_rows)
      running = [shard.running for shard in scheduler.shards]
      if not any(running):
        if not self._finished:
          return
        yield self._pop_finished()
        continue
      is_queued = self._fill_queue() or any(shard.waiting for shard in scheduler.shards)
      state = self._start_chunk(runner, weights, running)
      if len(self._finished) >= hosts.count():
        yield self._pop_finished()
      self._end_chunk(jax.device_get(state), running, is_queued)
      self.stats.evictions = scheduler.evictions
      for row in scheduler.remove_finished():
        self._rollouts[row.request][row.index] = row.rollout
        self._check_finished(row.request)

  def _start_chunk(
    self, runner: Runner, source: WeightSource, running: list[list[Row]]
  ) -> DecodeState:
    limits = [[(x.cache, x.length - 1 + x.room) for x in rows if x.cache] for rows in running]
    with jax.set_mesh(self._model.mesh):
      weights, adapters = source.load([[row.request.member for row in rows] for rows in running])
      runner.cache.fit(limits, self._group_size)
      self.stats.flops += runner.prefill(weights, running, adapters)
      return runner.decode(weights, running, adapters)

  def _end_chunk(self, state: DecodeState, running: list[list[Row]], is_queued: bool) -> None:
    """Hands each row its tokens, and counts the work."""
    limits, drawn = state.limit.tolist(), (state.tokens, state.logprobs, state.entropy)
    tokens = seen = 0
    for shard, rows in enumerate(running):
      for index, row in enumerate(rows):
        before = row.length
        count = row.take(*(x[shard, index, : limits[shard][index]].tolist() for x in drawn))
        tokens, seen = tokens + count, seen + count * before + count * (count - 1) // 2
    stats, steps = self.stats, int(np.max(state.limit))
    stats.tokens += tokens
    stats.decode_steps += steps
    stats.slots += steps * state.limit.size
    stats.flops += forward_flops(self._model.decoder.arch, tokens, seen, tokens)
    if is_queued:
      stats.queued_tokens += tokens
      stats.queued_slots += steps * len(running) * self._config.max_rows

  def _take_rows(self) -> list[Row]:
    """Returns rows for one shard: those of a group, which share its prompt, or of a member."""
    rows: list[Row] = []
    is_exclusive = bool(self._weights and self._weights.is_exclusive)
    while self._fill_queue():
      if rows:
        first, head = rows[0].request, self._queue[0].request
        same_group = head is first and len(rows) < self._config.max_rows
        if not (head.member == first.member if is_exclusive else same_group):
          break
      rows.append(self._queue.popleft())
    return rows

  def _fill_queue(self) -> bool:
    """Reads requests until a row is queued, and returns whether there is one."""
    while self._requests and not self._queue:
      if (request := next(self._requests[0], None)) is None:
        self._requests.popleft()
        continue
      self._rollouts[request] = list(request.group.rollouts)
      self._group_size = max(self._group_size, len(request.group.rollouts))
      self._queue.extend(rows_of(request, self._model, self._config))
      self._check_finished(request)
    return bool(self._queue)

  def _check_finished(self, request: Request) -> None:
    if all(rollout.finish for rollout in self._rollouts[request]):
      rollouts = tuple(self._rollouts.pop(request))
      self._finished.append((request, dataclasses.replace(request.group, rollouts=rollouts)))

  def _pop_finished(self) -> list[Finished]:
    finished, self._finished = self._finished, []
    return finished
