"""Drive-R1 on held-out rendered roads, with its two ablations."""

import dataclasses
import shutil
from pathlib import Path
from typing import Any

from absl import app, flags

import rl4reason
from benchmarks import runs
from benchmarks.record import RESULTS, record
from rl4reason.runtime import settings
from rl4reason.runtime.metrics import read_rows

_WORKDIR = flags.DEFINE_string("workdir", "runs/roads", "Keeps the runs, so that it can resume.")
_SEEDS = (1, 2, 3)  # The settings were chosen with seed 0, on the dev split.
_KINDS = ("mixed", "no_meta_action_reward", "long", "short")
_CHOSEN = flags.DEFINE_list("kinds", list(_KINDS), "Of runs.")


def _run(root: Path, kind: str, seed: int) -> dict[str, runs.Figures]:
  config: Any = rl4reason.load_config("drive_r1_roads")
  settings.override(config, {"seed": seed, "logging.tensorboard": False})
  if kind == "no_meta_action_reward":
    config.reward.meta_action = 0
  elif kind != "mixed":
    config.data.train = dataclasses.replace(config.data.train, thoughts=kind)
  stages = rl4reason.train(config, workdir := root / kind / f"seed-{seed}")["stages"]
  rows = read_rows(workdir / "metrics.jsonl")
  return {
    name: _figures(x["report"]) | {"seconds": sum(y["seconds"] for y in rows if y["stage"] == name)}
    for name, x in stages.items()
  }


def _figures(report: dict[str, Any]) -> runs.Figures:
  own = report["all_inputs"]
  figures = {name: own[name] for name in ("agreement", "unparseable")}
  for name, found in report.items():
    for protocol in ("st_p3", "uniad"):
      figures |= {f"{name}/{protocol}/{x}": found[protocol][x] for x in ("l2", "collision_percent")}
  return figures


def main(_: list[str]) -> None:
  jobs = [(Path(_WORKDIR.value), kind, seed) for kind in _CHOSEN.value for seed in _SEEDS]
  found = zip(jobs, runs.on_every_core(_run, jobs), strict=True)
  named = [(f"{job[1]}/{stage}", x) for job, stages in found for stage, x in stages.items()]
  record("driving", "make bench-driving", runs.over_seeds(*zip(*named, strict=True)))
  shutil.copy(jobs[0][0] / jobs[0][1] / "seed-1/plans.png", RESULTS / "driving.png")


if __name__ == "__main__":
  app.run(main)
