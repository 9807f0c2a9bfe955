"""VILASR's three stages on held-out mazes, beside a model that only thinks in words."""

from pathlib import Path
from typing import Any

from absl import app, flags
from rl4reason.configs.vilasr_mazes import get_config

from benchmarks import runs
from benchmarks.record import record
from rl4reason.runtime.metrics import read_rows

_WORKDIR = flags.DEFINE_string("workdir", "runs/mazes", "Keeps the runs, so that it can resume.")
_SIZES = flags.DEFINE_list("sizes", "3,4", "Each gets a record of its own.")
_SEEDS = (1, 2, 3)  # The settings were chosen with seed 0, on the dev split.
_KINDS = ("drawing", "no_drawing")


def _run(root: Path, size: int, kind: str, seed: int) -> runs.Figures:
  config, workdir = get_config(size, draws=kind == "drawing"), root / f"{size}/{kind}/seed-{seed}"
  config.seed, config.logging.tensorboard = seed, False
  stages, rows = runs.results_of(config, workdir)["stages"], read_rows(workdir / "metrics.jsonl")
  sampled = {
    name: [x["measure/reflective"] for x in rows if x["stage"] == name]
    for name in ("rejection", "rl")
  }
  # A stage's first samples come from the weights that the stage before left.
  rates = sampled["rejection"][0], sampled["rl"][0], sampled["rl"][-1]
  figures: dict[str, Any] = {}
  for (name, held_out), rate in zip(list(stages.items())[-3:], rates, strict=True):
    figures[f"{name}/accuracy"] = held_out["accuracy"]
    figures[f"{name}/reflective_when_greedy"] = held_out["measure/reflective"]
    figures[f"{name}/reflective_when_sampling"] = rate
  sums = ("seconds", "generated_tokens", "trained_tokens")
  return figures | {"steps": len(rows)} | {name: sum(x[name] for x in rows) for name in sums}


def main(_: list[str]) -> None:
  for size in map(int, _SIZES.value):
    jobs = [(Path(_WORKDIR.value), size, kind, seed) for kind in _KINDS for seed in _SEEDS]
    table = runs.over_seeds([job[2] for job in jobs], runs.on_every_core(_run, jobs))
    record(f"mazes_{size}", "make bench-mazes", table)


if __name__ == "__main__":
  app.run(main)
