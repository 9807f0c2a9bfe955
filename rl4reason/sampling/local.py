"""Our own sampler as a `Generator`, for any number of samples in bounded memory."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from rl4reason.data.example import Example
from rl4reason.models.model import Model
from rl4reason.runtime.mesh import shard_count, sharding
from rl4reason.sampling.environments import Environment
from rl4reason.sampling.generator import SamplingConfig
from rl4reason.sampling.prompts import Prompter
from rl4reason.sampling.responses import Response
from rl4reason.sampling.sampler import sample
from rl4reason.sampling.templates import PromptConfig

_CPU_CACHE_BYTES = 2 * 2**30

_log = logging.getLogger(__name__)


class LocalGenerator:
  def __init__(
    self,
    model: Model,
    prompt: PromptConfig,
    sampling: SamplingConfig,
    environment: Environment | None = None,
  ) -> None:
    # A base model may not list the token that ends a turn in the math template.
    if prompt.template == "math" and len(end := model.tokenizer.encode("<|im_end|>")) == 1:
      stop_ids = tuple({*model.tokenizer.stop_ids, int(end[0])})
      tokenizer = dataclasses.replace(model.tokenizer, stop_ids=stop_ids)
      model = dataclasses.replace(model, tokenizer=tokenizer)
    self._model, self._sampling = model, sampling
    self._prompter = Prompter(model.tokenizer, prompt, environment)

  def generate(
    self, examples: Sequence[Example], n: int, seed: int, start: int = 0
  ) -> Iterator[list[Response]]:
    prompts = list(map(self._prompter.encode, examples))
    context, wanted = self._model.decoder.arch.context, self._sampling.max_new_tokens
    room = context - min(wanted, context // 2)
    longest = max((len(prompt) for prompt in prompts if len(prompt) <= room), default=0)
    if (tokens := min(wanted, context - longest)) < wanted:
      _log.warning("The model's context of %d leaves room for only %d new tokens.", context, tokens)
    replies = self._sampling.max_observation_tokens if self._prompter.environment else 0
    rows = self._rows_that_fit(min(context, longest + tokens + replies))
    sampling = dataclasses.replace(self._sampling, max_new_tokens=tokens, max_rows=rows)

    # A question's samples come from `parts` equal groups, and each group has a number of its own.
    parts = math.ceil(n / rows)
    size = math.ceil(n / parts)
    at_once = rows // size * shard_count(self._model.mesh, "batch")
    places = [i for i in range(start, len(prompts)) if len(prompts[i]) <= room]
    numbers = (place * parts + part for place in places for part in range(parts))

    def responses() -> Iterator[Response]:
      while ids := list(itertools.islice(numbers, at_once)):
        starts = [self._prompter.start(examples[i // parts], [()] * size) for i in ids]
        for group in sample(self._model, starts, sampling, jax.random.key(seed), ids).groups:
          yield from map(self._prompter.response, group.rollouts)

    stream = responses()
    for prompt in prompts[start:]:
      yield list(itertools.islice(stream, parts * size))[:n] if len(prompt) <= room else []

  def _rows_that_fit(self, tokens: int) -> int:
    """The cache may take 2 GiB on a CPU, and a third of an accelerator's memory."""
    decoder, stats = self._model.decoder, jax.local_devices()[0].memory_stats() or {}
    arch, budget = decoder.arch, stats.get("bytes_limit", 0) // 3 or _CPU_CACHE_BYTES
    (heads,) = sharding(self._model.mesh, (arch.kv_heads,), ["heads"]).shard_shape((arch.kv_heads,))
    per_token = 2 * arch.layers * heads * arch.head_width * np.dtype(decoder.dtype).itemsize
    return max(1, min(self._sampling.max_rows, budget // (per_token * tokens)))
