"""MATWM's CPU presets as they are shipped, and the paper's three ablations."""

from pathlib import Path
from typing import Any

from absl import app, flags

import rl4reason
from benchmarks import runs
from benchmarks.record import record
from rl4reason.runtime import settings
from rl4reason.workdirs.jsonl import read_rows

_ABLATIONS: dict[str, dict[str, Any]] = {
  "nothing_ablated": {},
  "no_teammate_predictor": {"world.teammate_predictor": False},
  "uniform_replay": {"replay.decay": 1.0},
  "no_action_scaling": {"world.action_scaling": False},
}
# Each one's config, its changes and its number of seeds. They start at 1, since 0 was for tuning.
_EXPERIMENTS: dict[str, tuple[str, dict[str, Any], int]] = {
  **{x: (f"matwm_{x}", {}, 3) for x in ("smax_3m", "smax_2s3z", "smax_8m", "simple_spread")},
  "no_teammate_predictor": ("matwm_smax_3m", _ABLATIONS["no_teammate_predictor"], 3),
  **{f"following_{name}": ("matwm_following", x, 5) for name, x in _ABLATIONS.items()},
}
_WORKDIR = flags.DEFINE_string("workdir", "runs/matwm", "Keeps the runs, so that it can resume.")
_CHOSEN = flags.DEFINE_list("experiments", list(_EXPERIMENTS), "Each gets a record of its own.")


def _run(root: Path, experiment: str, seed: int) -> dict[str, Any]:
  name, changes, _ = _EXPERIMENTS[experiment]
  config, workdir = rl4reason.load_config(name), root / experiment / f"seed-{seed}"
  settings.override(config, changes | {"seed": seed, "logging.tensorboard": False})
  results = rl4reason.train(config, workdir)
  seconds = sum(row["seconds"] for row in read_rows(workdir / "metrics.jsonl"))
  return {"seed": seed, "training_minutes": round(seconds / 60, 1)} | results


def main(_: list[str]) -> None:
  for name in _CHOSEN.value:  # Each is recorded before the next begins.
    jobs = [(Path(_WORKDIR.value), name, seed + 1) for seed in range(_EXPERIMENTS[name][2])]
    seeds = runs.on_every_core(_run, jobs)
    record(
      f"matwm_{name}", "make bench-matwm", {"median": runs.median_scores(seeds), "runs": seeds}
    )


if __name__ == "__main__":
  app.run(main)
