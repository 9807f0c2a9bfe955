"""Workload L through the sampler, a pass a turn. It also runs in the tree of an earlier commit."""

import dataclasses
import itertools
from typing import Any

import jax
import numpy as np

from benchmarks.speed.turns import Turns, count_compilations
from rl4reason.devices.mesh import make_mesh
from rl4reason.models.scratch import ScratchConfig, scratch_model
from rl4reason.models.weights import init_params
from rl4reason.sampling.sampler import Group, SamplingConfig, sample


def main() -> None:
  turns = Turns(f"jax {jax.__version__}")
  count_compilations(turns)
  workload, key, rng = turns.workload, jax.random.key(0), np.random.default_rng(0)
  shape = ScratchConfig(workload["layers"], workload["width"], workload["heads"], context=4096)
  model = scratch_model(shape, make_mesh(), key)
  arch = dataclasses.replace(model.decoder.arch, kv_heads=workload["kv_heads"])
  # The stop token lies outside the vocabulary, so it comes only where a script forces it.
  stop = arch.vocab_size
  model = dataclasses.replace(
    model.with_decoder(arch=arch),
    variables={"params": init_params(arch, model.mesh, key)},
    tokenizer=dataclasses.replace(model.tokenizer, stop_ids=(stop,)),
  )
  groups = []
  for lengths in workload["lengths"]:
    prompt = rng.integers(stop, size=workload["prompt_tokens"])
    groups += [Group.start(prompt, [()], np.array([-1] * (n - 1) + [stop])) for n in lengths]
  config = SamplingConfig(workload["new_tokens"], max_rows=workload["slots"])
  for count in itertools.chain([workload["warm_up_responses"]], itertools.repeat(len(groups))):
    turns.pause()
    sampled: Any = sample(model, groups[:count], config, key)
    turns.counts["generated_tokens"] = sum(len(x.rollouts[0].tokens) for x in sampled.groups)
    if stats := getattr(sampled, "stats", None):  # Commits before the engine count neither.
      turns.counts.update(decode_steps=stats.decode_steps, occupancy=stats.occupancy)


if __name__ == "__main__":
  main()
