"""AdaBack against GRPO and SFT on the chain of parities, each from its seed's warm-up."""

from pathlib import Path
from typing import Any

from absl import app, flags

import rl4reason
from benchmarks import runs
from benchmarks.record import record

_WORKDIR = flags.DEFINE_string("workdir", "runs/parity", "Keeps the runs, so that it can resume.")
_SEEDS = (0, 1, 2)
# The stages of adaback_parity that each method has, and what it changes.
_METHODS: dict[str, tuple[tuple[str, ...], dict[str, Any]]] = {
  "adaback": (("sft", "rl"), {}),
  "brief_sft_then_grpo": (("sft", "rl"), {"guide": "none"}),
  "grpo": (("rl",), {"guide": "none"}),
  "long_sft": (("rl",), {"guide": "none", "method": "sft"}),
}


def _warm_up(root: Path, seed: int) -> None:
  config = runs.part_of("adaback_parity", ["warm_up"], {"seed": seed, "data.eval": None})
  rl4reason.train(config, root / f"warm_up/seed-{seed}")


def _run(root: Path, method: str, seed: int) -> runs.Figures:
  (stages, changes), workdir = _METHODS[method], root / f"{method}/seed-{seed}"
  start = {"seed": seed, "model.path": root / f"warm_up/seed-{seed}"}
  results = rl4reason.train(runs.part_of("adaback_parity", stages, changes | start), workdir)
  kept = ("reward_after", "accuracy_before", "accuracy_after", "forced_accuracy")
  return {name: results[name] for name in kept} | runs.costs(workdir)


def main(_: list[str]) -> None:
  root = Path(_WORKDIR.value)
  runs.on_every_core(_warm_up, [(root, seed) for seed in _SEEDS])
  jobs = [(root, method, seed) for method in _METHODS for seed in _SEEDS]
  table = runs.over_seeds([method for _, method, _ in jobs], runs.on_every_core(_run, jobs))
  runs.draw("parity", [root / method for method in _METHODS])
  warm_up = [round(runs.costs(root / f"warm_up/seed-{seed}")["seconds"]) for seed in _SEEDS]
  record("parity", "make bench-parity", {"seeds": _SEEDS, "warm_up_seconds": warm_up, **table})


if __name__ == "__main__":
  app.run(main)
