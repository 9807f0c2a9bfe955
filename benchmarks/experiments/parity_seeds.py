"""Trains `adaback_parity` as it ships with ten seeds that no tuning has seen."""

import statistics
from pathlib import Path

from absl import app, flags

import rl4reason
from benchmarks import runs
from benchmarks.record import record
from rl4reason.workdirs.jsonl import read_rows

_WORKDIR = flags.DEFINE_string(
  "workdir", "runs/parity-seeds", "Keeps the runs, so that it can resume."
)
_SEEDS = range(101, 111)
_LAST_STEPS = 100  # Of the warm-up, over which its loss is averaged.


def _run(root: Path, seed: int) -> runs.Figures:
  config, workdir = rl4reason.load_config("adaback_parity"), root / f"seed-{seed}"
  config.seed, config.logging.tensorboard = seed, False
  results = runs.results_of(config, workdir)
  rows = read_rows(workdir / "metrics.jsonl")
  losses = [row["loss"] for row in rows if row["stage"] == "warm_up"]
  return {
    "warm_up_loss": statistics.fmean(losses[-_LAST_STEPS:]),
    "accuracy": results["accuracy_after"],
    "forced_accuracy": results["forced_accuracy"],
    "seconds": sum(row["seconds"] for row in rows),
  }


def main(_: list[str]) -> None:
  figures = runs.on_every_core(_run, [(Path(_WORKDIR.value), seed) for seed in _SEEDS])
  table = runs.over_seeds(["adaback"] * len(figures), figures)
  record("parity_seeds", "make bench-parity-seeds", {"seeds": list(_SEEDS), **table})


if __name__ == "__main__":
  app.run(main)
