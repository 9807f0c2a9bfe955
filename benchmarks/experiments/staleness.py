"""Trains on long and uneven responses, on-policy and with partial rollouts, for 3 seeds each.

A small model counts down from a log-normal number to zero. Its warm-up shows countdowns that
sometimes skip a number, and only a countdown with no slip earns the reward.
"""

import argparse
import dataclasses
import functools
import random
import statistics
from pathlib import Path
from typing import Any

import jax

import rl4reason
from benchmarks import runs
from benchmarks.record import record
from rl4reason.runtime import settings
from rl4reason.workdirs.jsonl import read_rows

_LARGEST, _MEDIAN, _SIGMA = 255, 32, 0.9
_SLIPS = 0.03  # The share of the warm-up's steps that skip a number.
_NAMES = {"on_policy": 0, "stale": 2}


def countdowns(split: str, count: int, slips: float = 0.0) -> list[rl4reason.Example]:
  """Returns problems such as "7 90 from 34". The first two numbers only make each one distinct."""
  rng, examples = random.Random(split), []
  for _ in range(count):
    start = min(_LARGEST, 2 + int(_MEDIAN * rng.lognormvariate(0, _SIGMA)))
    numbers = [n for n in reversed(range(start)) if n == 0 or rng.random() >= slips]
    question = f"{rng.randrange(_LARGEST)} {rng.randrange(_LARGEST)} from {start}"
    examples.append(rl4reason.Example(question, str(start), " ".join(map(str, numbers))))
  return examples


def has_no_slip(example: rl4reason.Example, response: rl4reason.Response) -> dict[str, float]:
  wanted = list(map(str, reversed(range(int(example.answer)))))
  return {"correct": float(response.text.split() == wanted)}


def _config(seed: int, changes: dict[str, Any]) -> rl4reason.Config:
  config = rl4reason.Config(seed=seed, checkpoint_every=1000, reward=has_no_slip)
  config.model.scratch.heads = 4
  config.model.scratch.alphabet = ("\n", "from", *map(str, range(_LARGEST + 1)))
  config.sampling.max_new_tokens = _LARGEST + 1
  config.logging.tensorboard, config.logging.samples_every = False, 0
  settings.override(config, changes)
  return config


def _accuracies(workdir: Path, split: str) -> runs.Figures:
  """Returns the share of right samples at temperature 1, and that on the longest quarter."""
  examples = sorted(countdowns(split, 512), key=lambda example: int(example.answer))
  sampling, key = dataclasses.replace(_config(0, {}).sampling, max_rows=256), jax.random.key(0)
  groups = rl4reason.rollout(
    rl4reason.load_model(workdir), examples, n=2, key=key, sampling=sampling
  )
  right = [statistics.fmean(x.rewards) for x in rl4reason.score(has_no_slip, groups)]
  return {"accuracy": statistics.fmean(right), "accuracy_on_longest": statistics.fmean(right[384:])}


def _warm_up(root: Path, split: str) -> runs.Figures:
  changes = {"method": "sft", "steps": 300, "optimizer.learning_rate": 3e-3}
  changes |= {"data.train": functools.partial(countdowns, "warm_up", 4096, _SLIPS)}
  runs.results_of(_config(0, changes | {"prompts_per_step": 16}), root / "warm_up")
  return _accuracies(root / "warm_up", split)


def _run(root: Path, split: str, seed: int, name: str, steps: int, rate: float) -> runs.Figures:
  jax.config.update("jax_enable_compilation_cache", False)  # Or one would compile for the other.
  changes = {"model.path": root / "warm_up", "max_staleness": _NAMES[name], "steps": steps}
  changes |= {"data.train": functools.partial(countdowns, "train", 4096)}
  workdir = root / f"{name}-{steps}-{rate}-seed-{seed}"
  runs.results_of(_config(seed, changes | {"optimizer.learning_rate": rate}), workdir)
  rows = read_rows(workdir / "metrics.jsonl")
  sums = ("seconds", "seconds_sample", "generated_tokens")
  figures = {key: sum(row[key] for row in rows) for key in sums}
  figures["median_step_seconds"] = statistics.median(row["seconds"] for row in rows)
  figures["stale_tokens"] = statistics.fmean(row.get("stale_tokens", 0) for row in rows)
  return figures | _accuracies(workdir, split)


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--workdir", type=Path, default=Path("runs/staleness"))
  parser.add_argument("--split", default="test")
  parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
  parser.add_argument("--steps", type=int, default=160)
  parser.add_argument("--rate", type=float, default=3e-4)
  args = parser.parse_args()
  (start,) = runs.on_every_core(_warm_up, [(args.workdir, args.split)])
  figures = {"seeds": args.seeds, "steps": args.steps, "rate": args.rate, "start": start}
  names, found = list[str](), list[runs.Figures]()
  for seed in args.seeds:  # A seed's two runs go side by side, one to a core.
    jobs = [(args.workdir, args.split, seed, name, args.steps, args.rate) for name in _NAMES]
    names, found = [*names, *_NAMES], found + runs.on_every_core(_run, jobs)
    name = "staleness" if args.split == "test" else "staleness_tuning"
    record(name, "make bench-staleness", figures | runs.over_seeds(names, found))


if __name__ == "__main__":
  main()
