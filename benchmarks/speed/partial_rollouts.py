"""Counts the tokens of a decode step with and without partial rollouts, at log-normal lengths."""

import dataclasses
import math
import random
import time
from typing import Any, NamedTuple

import numpy as np

import rl4reason
from benchmarks.record import record
from rl4reason.collecting.partial import Backlog, sample_partially
from rl4reason.sampling.decoding.requests import Request
from rl4reason.sampling.sampler import Sampler

# The spread of the logarithm is that of reasoning runs: between prompts, and within a group.
_BETWEEN, _WITHIN = 0.7, 0.55


class Sizes(NamedTuple):
  """How much is sampled. `median` is that of the responses' lengths."""

  steps: int
  prompts: int
  group: int
  median: int


def count(
  model: rl4reason.Model, config: rl4reason.SamplingConfig, staleness: int, sizes: Sizes
) -> dict[str, float]:
  """Returns the tokens of the groups that the steps would train on, and what sampling took."""
  (stop,), rng = model.tokenizer.stop_ids, random.Random(0)

  def begin() -> tuple[Any, Request]:
    median = sizes.median * math.exp(rng.gauss(0, _BETWEEN))
    drawn = (1 + int(median * math.exp(rng.gauss(0, _WITHIN))) for _ in range(sizes.group))
    lengths = [min(config.max_new_tokens, length) for length in drawn]
    # A script ends all of a group's rows at one place, so a longer prefix makes a row shorter.
    prefixes = [[4] * (max(lengths) - n) for n in lengths]
    group = rl4reason.Group.start([5], prefixes, [-1] * (max(lengths) - 1) + [stop])
    return None, Request(group, np.zeros(2, np.uint32), rng.getrandbits(30))

  def begin_several(number: int) -> list[tuple[Any, Request]]:
    return [begin() for _ in range(number)]

  sampler, backlog, started = Sampler(config), Backlog(staleness), time.perf_counter()
  tokens = steps = 0
  for step in range(sizes.steps):
    with sampler.set_weights(model):
      if staleness:
        taken = sample_partially(backlog, sampler, begin_several, sizes.prompts, step)
        groups = [x.group for x in taken]
      else:
        sampler.submit(request for _, request in begin_several(sizes.prompts))
        groups = [group for some in iter(sampler.take, []) for _, group in some]
    tokens += sum(int(row.sampled.sum()) + 1 for group in groups for row in group.rollouts)
    steps += sampler.stats.decode_steps
  return {"tokens": tokens, "decode_steps": steps, "seconds": time.perf_counter() - started}


def main() -> None:
  settings = rl4reason.load_config("grpo_tiny").model
  settings.scratch.layers, settings.scratch.heads = 1, 1  # Only the scheduler matters.
  model = rl4reason.init_model(settings)
  stop = model.decoder.arch.vocab_size  # It is never drawn.
  tokenizer = dataclasses.replace(model.tokenizer, stop_ids=(stop,))
  model, sizes = dataclasses.replace(model, tokenizer=tokenizer), Sizes(24, 8, 8, 96)
  config = rl4reason.SamplingConfig(1024)
  figures = {staleness: count(model, config, staleness, sizes) for staleness in (0, 1, 2, 4)}
  workload = sizes._asdict() | {"limit": config.max_new_tokens, "slots": config.max_rows}
  record(
    "partial_rollouts",
    "make bench-partial-rollouts",
    {"workload": workload, "by_staleness": figures},
  )


if __name__ == "__main__":
  main()
