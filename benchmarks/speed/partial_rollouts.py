"""Counts the tokens of a decode step with and without partial rollouts, at log-normal lengths."""

import dataclasses
import functools
import math
import random
from typing import Any

import numpy as np

import rl4reason
from benchmarks.record import record
from rl4reason.collecting.partial import Backlog, sample_partially
from rl4reason.runtime.process import configure_process
from rl4reason.sampling.decoding.requests import Request
from rl4reason.sampling.sampler import Sampler

_STEPS, _PROMPTS, _GROUP, _LIMIT = 12, 8, 8, 1024
# The spread of the logarithm is that of reasoning runs: between prompts, and within a group.
_MEDIAN, _BETWEEN, _WITHIN = 96, 0.7, 0.55


def _begin(rng: random.Random, stop: int, count: int) -> list[tuple[Any, Request]]:
  """Returns groups whose rows end after `_GROUP` different numbers of tokens."""
  begun = []
  for _ in range(count):
    median = _MEDIAN * math.exp(rng.gauss(0, _BETWEEN))
    lengths = [
      min(_LIMIT, 1 + int(median * math.exp(rng.gauss(0, _WITHIN)))) for _ in range(_GROUP)
    ]
    # A script ends all of a group's rows at one place, so a longer prefix makes a row shorter.
    prefixes = [[4] * (max(lengths) - n) for n in lengths]
    group = rl4reason.Group.start([5], prefixes, [-1] * (max(lengths) - 1) + [stop])
    begun.append((None, Request(group, np.zeros(2, np.uint32), rng.getrandbits(30))))
  return begun


def main() -> None:
  configure_process()
  model = rl4reason.init_model(rl4reason.load_config("grpo_tiny").model)
  stop = model.decoder.arch.vocab_size  # It is never drawn.
  model = dataclasses.replace(
    model, tokenizer=dataclasses.replace(model.tokenizer, stop_ids=(stop,))
  )
  figures = {}
  for staleness in (0, 1, 2, 4):
    sampler, backlog = Sampler(rl4reason.SamplingConfig(_LIMIT)), Backlog(staleness)
    begin, tokens, steps = functools.partial(_begin, random.Random(0), stop), 0, 0
    for step in range(_STEPS):
      with sampler.set_weights(model):
        if staleness:
          groups = [x.group for x in sample_partially(backlog, sampler, begin, _PROMPTS, step)]
        else:
          sampler.submit(request for _, request in begin(_PROMPTS))
          groups = [group for some in iter(sampler.take, []) for _, group in some]
      # Only the tokens of the groups that a step trains on count.
      tokens += sum(int(row.sampled.sum()) + 1 for group in groups for row in group.rollouts)
      steps += sampler.stats.decode_steps
    figures[staleness] = {"tokens": tokens, "decode_steps": steps}
  sizes = {
    "steps": _STEPS,
    "prompts": _PROMPTS,
    "group": _GROUP,
    "median": _MEDIAN,
    "limit": _LIMIT,
  }
  record(
    "partial_rollouts", "make bench-partial-rollouts", {"workload": sizes, "by_staleness": figures}
  )


if __name__ == "__main__":
  main()
