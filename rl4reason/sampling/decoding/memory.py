"""Divides a device's free memory between the KV cache and the rows that decode at once."""

import math

import numpy as np

from rl4reason.devices.mesh import shard_count
from rl4reason.models.architecture import layer_weights
from rl4reason.models.logprobs import COPIES_OF_LOGITS
from rl4reason.models.model import Model
from rl4reason.rollouts.config import SamplingConfig

_CACHE_SHARE = 0.75  # Of the free memory. The programs' temporary arrays need the rest.
_FEWEST_ROWS, _MOST_ROWS = 8, 512  # An accelerator gains no speed from more.


def cache_budget(model: Model, free: float) -> int:
  """Returns the cache's part of a device's `free` bytes. Quantised layers need room to expand."""
  arch, expanded = model.decoder.arch, 0.0
  if model.is_quantised:
    experts = arch.expert_weights / shard_count(model.mesh, "expert")
    weights = 2 * layer_weights(arch) / arch.layers + experts
    expanded = weights * np.dtype(model.decoder.dtype).itemsize
  return max(1, int(_CACHE_SHARE * (free - expanded)))


def rows_that_fit(model: Model, config: SamplingConfig, free: float) -> float:
  """Returns how many rows a data shard can decode at once, if they average half their limit."""
  arch, size = model.decoder.arch, np.dtype(model.decoder.dtype).itemsize
  split = math.gcd(arch.kv_heads, shard_count(model.mesh, "heads"))
  token = 2 * arch.attention_layers * arch.kv_heads // split * arch.head_width * size
  by_cache = cache_budget(model, free) / (token * config.max_new_tokens / 2 + arch.state_bytes)
  by_logits = (1 - _CACHE_SHARE) * free / (2 * COPIES_OF_LOGITS * 4 * arch.vocab_size)
  return min(by_cache, by_logits)


def rows_for(model: Model, config: SamplingConfig, free: float, *, has_members: bool) -> int:
  """Returns how many responses a data shard should decode at once, given its `free` bytes.

  `has_members` is true for evolution strategies. Each row may then hold its own noise, so the
  result is at most `config.max_rows`, as it is on a CPU.
  """
  is_cpu = model.mesh.devices.flat[0].platform == "cpu"
  rows = int(config.max_rows) if is_cpu or has_members else _MOST_ROWS
  while rows > _FEWEST_ROWS and rows > rows_that_fit(model, config, free):
    rows //= 2
  return rows
