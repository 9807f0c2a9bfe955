"""Workload L through the sampler, a pass a turn. It also runs in the tree of an earlier commit."""

import dataclasses
from typing import Any

import jax
import numpy as np

from benchmarks.turns import Turns, count_compilations
from rl4reason.models.scratch import ScratchConfig, scratch_model
from rl4reason.runtime.mesh import make_mesh
from rl4reason.sampling.sampler import Group, SamplingConfig, sample


def main() -> None:
  turns = Turns(f"jax {jax.__version__}")
  count_compilations(turns)
  workload, key, rng = turns.workload, jax.random.key(0), np.random.default_rng(0)
  shape = ScratchConfig(workload["layers"], workload["width"], workload["heads"], context=4096)
  model = scratch_model(shape, make_mesh(), key)
  # The stop token is one that only pads the vocabulary, so it comes where a script forces it.
  known, stop = model.decoder.arch.known_tokens, model.decoder.arch.vocab_size - 1
  model = dataclasses.replace(
    model, tokenizer=dataclasses.replace(model.tokenizer, stop_ids=(stop,))
  )
  groups = []
  for lengths in workload["lengths"]:
    prompt = rng.integers(known, size=workload["prompt_tokens"])
    groups += [Group.start(prompt, [()], np.array([-1] * (n - 1) + [stop])) for n in lengths]
  config = SamplingConfig(workload["new_tokens"], max_rows=workload["slots"])
  while True:
    turns.pause()
    sampled: Any = sample(model, groups, config, key)
    turns.counts["generated_tokens"] = sum(len(x.rollouts[0].tokens) for x in sampled.groups)
    if stats := getattr(sampled, "stats", None):  # Commits before the engine count neither.
      turns.counts.update(decode_steps=stats.decode_steps, occupancy=stats.occupancy)


if __name__ == "__main__":
  main()
