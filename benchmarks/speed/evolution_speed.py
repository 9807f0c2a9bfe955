"""What ES costs beyond decoding, on SmolLM2-135M."""

import dataclasses
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from rl4reason.runtime.process import configure_process

configure_process()  # As the command line does.

import jax

import rl4reason
from benchmarks import runs
from benchmarks.record import record
from rl4reason.methods.evolution.members import MemberWeights
from rl4reason.methods.evolution.noise import seed_of
from rl4reason.methods.evolution.rule import EvolutionConfig
from rl4reason.rollouts.groups import Group
from rl4reason.sampling.prompts import Prompter
from rl4reason.sampling.sampler import Sampler, requests_for, sample
from rl4reason.workdirs.jsonl import read_rows

_MEMBERS, _ROUNDS = 64, 3
_PHASES = ("seconds", "seconds_sample", "seconds_noise", "seconds_reward", "seconds_update")


def _full() -> list[dict[str, float]]:
  """Steps of the real loop, after one that compiles. Every phase grows with the population."""
  changes = {"method": "es", "sampling.temperature": 0.0, "es.population": 2}
  changes |= {"prompts_per_step": 128, "steps": 3, "data.eval": None}
  with tempfile.TemporaryDirectory() as folder:
    rl4reason.train(runs.part_of("grpo_word_problems", [], changes), folder)
    rows = read_rows(Path(folder) / "metrics.jsonl")[1:]
  return [
    {name: round(row[name], 2) for name in _PHASES}
    | {"outside_generation": round(1 - row["seconds_sample"] / row["seconds"], 3)}
    | {"fitness_std": round(row["fitness_std"], 4)}  # At 0 there would be no update to time.
    for row in rows
  ]


def _low_rank(name: str) -> dict[str, Any]:
  """A prompt for each member, against the same prompts with no noise. Rows run to the limit."""
  config: Any = rl4reason.load_config(name)
  config.sampling.temperature, config.sampling.ignore_stop_tokens = 0.0, True
  model, key = rl4reason.load_model(config.model.path), jax.random.key(0)
  prompter = Prompter(model.tokenizer, config.prompt)
  examples = rl4reason.load_examples(config.data.train)[:_MEMBERS]
  starts = [Group.start(prompter.encode(example.question), [()]) for example in examples]
  settings = EvolutionConfig(_MEMBERS, noise_rank=1, mirrored=True)

  def plain() -> None:
    sample(model, starts, config.sampling, key)

  def low_rank() -> None:
    weights = MemberWeights(model, seed_of(key), settings, config.sampling.max_rows)
    sampler = Sampler(config.sampling).set_weights(model, weights)
    requests = requests_for(model, starts, config.sampling, key)
    sampler.submit(dataclasses.replace(request, member=request.number) for request in requests)
    list(iter(sampler.take, []))

  seconds: dict[str, list[float]] = {"plain": [], "low_rank": []}
  for turn in range(_ROUNDS + 1):
    for function in (plain, low_rank):
      started = time.perf_counter()
      function()
      seconds[function.__name__] += [round(time.perf_counter() - started, 2)] if turn else []
  ratios = [round(a / b, 3) for a, b in zip(*seconds.values(), strict=True)]
  return seconds | {"ratios": ratios, "ratio": statistics.median(ratios)}


def main() -> None:
  low_rank = {name: _low_rank(name) for name in ("grpo_workload_w", "grpo_word_problems")}
  record("evolution_speed", "make bench-es-speed", {"full": _full(), "low_rank": low_rank})


if __name__ == "__main__":
  main()
