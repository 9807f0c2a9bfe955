"""Compiles the sampler's programs at their largest, from shapes alone."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from rl4reason.devices.compiling import AotCompiler
from rl4reason.devices.mesh import Tree, abstract_batch
from rl4reason.models.model import Model
from rl4reason.rollouts.config import SamplingConfig
from rl4reason.sampling.decoding import programs
from rl4reason.sampling.decoding.kv_cache import KVCache
from rl4reason.sampling.decoding.requests import Request, calls_of
from rl4reason.sampling.decoding.rows import Row
from rl4reason.sampling.decoding.runner import Runner
from rl4reason.sampling.decoding.scheduler import Scheduler, Shard
from rl4reason.sampling.decoding.sizes import Tuning
from rl4reason.sampling.decoding.weights import SamplerWeights


class SamplerPlan(NamedTuple):
  """The sampler's executables, and the cache that they use."""

  prefill: list[Any]
  decode: Any
  cache: Tree
  rows: int  # How many responses fit in the cache at their limit, on all the devices together.


def plan_sampler(
  model: Model,
  weights: SamplerWeights,
  requests: Sequence[Request],
  config: SamplingConfig,
  tuning: Tuning,
  run: AotCompiler,
) -> SamplerPlan:
  """Admits the first rows of `requests`, fills the cache with them, and has `run` compile."""
  tuning = dataclasses.replace(tuning, is_fused=True)
  cache, mesh, decoder = KVCache(model, tuning, config.max_rows), model.mesh, model.decoder
  shards = list(map(Shard, cache.allocators))
  rows = [Row(x, model) for request in requests for x in calls_of(request, model, config).values()]
  share = -(-len(rows) // len(shards))
  for index, shard in enumerate(shards):
    shard.waiting.extend(rows[index * share : (index + 1) * share])
  Scheduler(shards, cache.max_rows, cache.capacity, tuning.chunk_steps, False).schedule(list)
  whole_rows = sum(_fill(shard, cache.capacity) for shard in shards)
  running = [shard.running for shard in shards]
  limits = [[(row.cache, row.length) for row in own if row.cache] for own in running]
  cache.choose_sizes(limits, len(requests[0].group.rollouts))
  pools = cache.pool_shapes()

  runner, adapters = Runner(model, tuning, cache), [[0] * len(own) for own in running]
  tiles, calls, _ = runner.prefill_inputs(running, adapters)
  with jax.set_mesh(mesh):
    if calls:
      tiles, (inputs, view) = abstract_batch(mesh, (tiles, calls[0]))
      images = tiles and run(programs.encode_tiles, decoder, weights.outside, tiles)
      x, rotary = run(programs.embed_given, decoder, weights.outside, inputs, images)
      run(programs.prefill, decoder, weights, pools, x, rotary, view, inputs.adapters)
    runner.note_rows(running)
    arrays = abstract_batch(mesh, runner.decode_inputs(running, adapters))
    if tuning.has_device_loop(weights):
      run(programs.decode, decoder, weights, pools, *arrays)
    else:
      run(programs.decode_step, decoder, weights, np.int32(0), pools, *arrays)
  return SamplerPlan(run.programs[:-1], run.programs[-1], pools, whole_rows)


def _fill(shard: Shard, capacity: int) -> int:
  """Reserves pages for the running rows in turn, and returns how many can reach their limit."""
  allocator = shard.allocator
  for count, row in enumerate(shard.running):
    assert row.cache
    limit, left = row.length - 1 + row.room, capacity - allocator.in_use
    if count and allocator.pages_to_reserve(row.cache, limit) > left:
      allocator.reserve(row.cache, row.length + left * allocator.page_size - 1)
      return count
    allocator.reserve(row.cache, limit)
  return len(shard.running)
