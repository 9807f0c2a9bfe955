"""Drive-R1 on held-out rendered roads, with its two ablations."""

import shutil
import statistics
from pathlib import Path
from typing import Any

from absl import app, flags

import rl4reason
from benchmarks import runs
from benchmarks.record import RESULTS, record
from rl4reason.runtime.metrics import read_rows

_WORKDIR = flags.DEFINE_string("workdir", "runs/roads", "Keeps the runs, so that it can resume.")
_ABLATED = flags.DEFINE_integer("ablated_seeds", 1, "How many of the seeds get the ablations.")
_SEEDS = (1, 2, 3)  # The settings were chosen with seed 0, on the dev split.


def _run(root: Path, seed: int, ablated: bool) -> dict[str, runs.Figures]:
  """Both RL runs start from the weights of SFT on the mix of long and short thoughts."""
  found, shared = {}, {"seed": seed}
  for thoughts in ("mixed", "long", "short") if ablated else ("mixed",):
    config = runs.part_of("drive_r1_roads", ["sft"], shared | {"data.train.thoughts": thoughts})
    found[f"sft_{thoughts}"] = _trained(config, root / f"sft_{thoughts}/seed-{seed}")
  for name, weight in (("rl", 1), ("rl_without_meta_action", 0))[: 1 + ablated]:
    changes = {"model.path": root / f"sft_mixed/seed-{seed}", "reward.meta_action": weight}
    config = runs.part_of("drive_r1_roads", ["rl"], shared | changes)
    found[name] = _trained(config, root / f"{name}/seed-{seed}")
  return found


def _trained(config: rl4reason.Config, workdir: Path) -> runs.Figures:
  figures = _figures(runs.results_of(config, workdir)["report"])
  errors = [row["l2"] for row in read_rows(workdir / "plans.jsonl")]
  return figures | {
    "median_error": statistics.median(errors),
    "seconds": runs.costs(workdir)["seconds"],
  }


def _figures(report: dict[str, Any]) -> runs.Figures:
  own = report["all_inputs"]
  figures = {name: own[name] for name in ("agreement", "unparseable")}
  for name, found in report.items():
    for protocol in ("st_p3", "uniad"):
      figures |= {f"{name}/{protocol}/{x}": found[protocol][x] for x in ("l2", "collision_percent")}
  return figures


def main(_: list[str]) -> None:
  root = Path(_WORKDIR.value)
  seeds = runs.on_every_core(_run, [(root, x, x <= _ABLATED.value) for x in _SEEDS])
  named = [pair for found in seeds for pair in found.items()]
  record("driving", "make bench-driving", runs.over_seeds(*zip(*named, strict=True)))
  shutil.copy(root / "rl/seed-1/plans.png", RESULTS / "driving.png")


if __name__ == "__main__":
  app.run(main)
