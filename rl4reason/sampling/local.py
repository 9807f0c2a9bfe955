"""Our own sampler as a `Generator`, for any number of samples in bounded memory."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from rl4reason.data.example import Example
from rl4reason.models.model import Model
from rl4reason.rollouts.groups import Group, Rollout
from rl4reason.rollouts.prompt_config import PromptConfig
from rl4reason.rollouts.responses import Response
from rl4reason.rollouts.sampling_config import SamplingConfig, token_limits
from rl4reason.runtime.mesh import shard_count, sharding
from rl4reason.sampling.environments import Environment
from rl4reason.sampling.prompts import Prompter
from rl4reason.sampling.sampler import sample

_CPU_CACHE_BYTES = 2 * 2**30


class LocalGenerator:
  def __init__(
    self,
    model: Model,
    prompt: PromptConfig,
    sampling: SamplingConfig,
    environment: Environment | None = None,
  ) -> None:
    self._model, self._sampling = model, sampling
    self._prompter = Prompter(model.tokenizer, prompt, environment)

  def generate(
    self, examples: Sequence[Example], n: int, seed: int, start: int = 0
  ) -> Iterator[list[Response]]:
    lengths = [len(self._prompter.encode(example)) for example in examples]
    context = self._model.decoder.arch.context
    longest = max((length for length in lengths if length < context), default=0)
    first, *larger = (self._within(limit, longest) for limit in token_limits(self._sampling))

    # A question's samples come from `parts` equal groups, and each group has a number of its own.
    parts = math.ceil(n / first.max_rows)
    size = math.ceil(n / parts)
    at_once = first.max_rows // size * shard_count(self._model.mesh, "batch")
    places = [i for i in range(start, len(examples)) if lengths[i] < context]
    numbers = (place * parts + part for place in places for part in range(parts))

    def responses() -> Iterator[Response]:
      while ids := list(itertools.islice(numbers, at_once)):
        starts = [self._prompter.start(examples[i // parts], [()] * size) for i in ids]
        key = jax.random.key(seed)
        groups = sample(self._model, starts, first, key, ids, ends_at_context=True).groups
        for number, group in zip(ids, groups, strict=True):
          for row in self._continued(group, larger, jax.random.fold_in(key, number)):
            yield self._prompter.response(row)

    stream = responses()
    for length in lengths[start:]:
      yield list(itertools.islice(stream, parts * size))[:n] if length < context else []

  def _continued(
    self, group: Group, larger: Sequence[SamplingConfig], key: jax.Array
  ) -> list[Rollout]:
    """Returns the group's rows, with those that were cut off continued under each larger limit."""
    rows, room = list(group.rollouts), self._model.decoder.arch.context - len(group.prompt)
    for sampling in larger:
      cut = [i for i, row in enumerate(rows) if row.finish == "length" and len(row.tokens) < room]
      if not cut:
        break
      reopened = (dataclasses.replace(rows[i], finish=None) for i in cut)
      starts = [dataclasses.replace(group, rollouts=(row,)) for row in reopened]
      tokens = sampling.max_new_tokens - len(rows[cut[0]].tokens)
      more, key = (
        dataclasses.replace(sampling, max_new_tokens=tokens),
        jax.random.fold_in(key, tokens),
      )
      done = sample(self._model, starts, more, key, cut, ends_at_context=True).groups
      for i, longer in zip(cut, done, strict=True):
        rows[i] = longer.rollouts[0]
    return rows

  def _within(self, limit: int, longest_prompt: int) -> SamplingConfig:
    """Returns the settings for a token limit, with as many rows at once as then fit in memory."""
    context = self._model.decoder.arch.context
    replies = self._sampling.max_observation_tokens if self._prompter.environment else 0
    rows = self._rows_that_fit(min(context, longest_prompt + limit + replies))
    return dataclasses.replace(self._sampling, max_new_tokens=limit, max_rows=rows)

  def _rows_that_fit(self, tokens: int) -> int:
    """The cache may take 2 GiB on a CPU, and a third of an accelerator's memory."""
    decoder, stats = self._model.decoder, jax.local_devices()[0].memory_stats() or {}
    arch, budget = decoder.arch, stats.get("bytes_limit", 0) // 3 or _CPU_CACHE_BYTES
    (heads,) = sharding(self._model.mesh, (arch.kv_heads,), ["heads"]).shard_shape((arch.kv_heads,))
    per_token = 2 * arch.layers * heads * arch.head_width * np.dtype(decoder.dtype).itemsize
    return max(1, min(self._sampling.max_rows, budget // (per_token * tokens)))
