"""AdaBack against GRPO and SFT on the chain of parities, each from its seed's warm-up."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import app, flags

import rl4reason
from benchmarks import runs
from benchmarks.record import record
from rl4reason.tasks.parity import parity

_WORKDIR = flags.DEFINE_string("workdir", "runs/parity", "Keeps the runs, so that it can resume.")
_LONGER = flags.DEFINE_bool("longer", False, "24 bits, against the stronger baseline alone.")
_SEEDS, _LENGTH = (0, 1, 2), 16
# The stages of adaback_parity that each method has, and what it changes.
_METHODS: dict[str, tuple[tuple[str, ...], dict[str, Any]]] = {
  "adaback": (("sft", "rl"), {}),
  "brief_sft_then_grpo": (("sft", "rl"), {"guide": "none"}),
  "grpo": (("rl",), {"guide": "none"}),
  "long_sft": (("rl",), {"guide": "none", "method": "sft"}),
}


def _config(stages: Sequence[str], changes: dict[str, Any], length: int) -> Any:
  config = runs.part_of("adaback_parity", stages, changes)
  if length != _LENGTH:
    drills, train, test = (
      functools.partial(parity, x, length) for x in ("drills", "train", "test")
    )
    config.data.train, config.data.eval = train, config.data.eval and test
    config.sampling.max_new_tokens = 2 * length + 2
    for stage in config.stages:
      stage.changes |= {"data.train": drills} if stage.name == "warm_up" else {}
  return config


def _warm_up(root: Path, seed: int, length: int) -> None:
  config = _config(["warm_up"], {"seed": seed, "data.eval": None}, length)
  rl4reason.train(config, root / f"warm_up/seed-{seed}")


def _run(root: Path, method: str, seed: int, length: int) -> runs.Figures:
  (stages, changes), workdir = _METHODS[method], root / f"{method}/seed-{seed}"
  start = {"seed": seed, "model.path": root / f"warm_up/seed-{seed}"}
  results = rl4reason.train(_config(stages, changes | start, length), workdir)
  kept = ("reward_after", "accuracy_before", "accuracy_after", "forced_accuracy")
  return {name: results[name] for name in kept} | runs.costs(workdir)


def main(_: list[str]) -> None:
  name, command, length, methods = "parity", "make bench-parity", _LENGTH, list(_METHODS)
  if _LONGER.value:
    name, command, length, methods = "parity_24", "make bench-parity-24", 24, methods[:2]
  root = Path(_WORKDIR.value) / str(length)
  runs.on_every_core(_warm_up, [(root, seed, length) for seed in _SEEDS])
  jobs = [(root, method, seed, length) for method in methods for seed in _SEEDS]
  table = runs.over_seeds([job[1] for job in jobs], runs.on_every_core(_run, jobs))
  runs.draw(name, [root / method for method in methods])
  warm_up = [round(runs.costs(root / f"warm_up/seed-{seed}")["seconds"]) for seed in _SEEDS]
  record(name, command, {"seeds": _SEEDS, "warm_up_seconds": warm_up, **table})


if __name__ == "__main__":
  app.run(main)
