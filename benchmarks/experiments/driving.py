"""Drive-R1 on roads whose path the history usually predicts, beside plain SFT and more SFT."""

import shutil
from pathlib import Path

from absl import app, flags

from benchmarks import runs
from benchmarks.record import RESULTS, record
from benchmarks.tuning import Arm, compare
from rl4reason.runtime.files import read_json

_WORKDIR = flags.DEFINE_string("workdir", "runs/roads", "Keeps the runs, so that it can resume.")
_SEEDS = (1, 2, 3)
_FIRST_RATES = (1.5e-3, 3e-3)


def arms() -> dict[str, Arm]:
  """Returns the methods. `more_sft` imitates the very scenes that `rl` practises on."""
  plain = runs.part_of("drive_r1_roads", ["sft"], {"data.train.thoughts": "none"})
  more_sft = runs.part_of("drive_r1_roads", ["rl"], {})
  more_sft.stages[0].changes |= {"method": "sft"}
  return {
    "sft": Arm(runs.part_of("drive_r1_roads", ["sft"], {}), _FIRST_RATES),
    "plain_sft": Arm(plain, _FIRST_RATES),
    "rl": Arm(runs.part_of("drive_r1_roads", ["rl"], {}), (1.5e-4, 5e-4), start="sft"),
    "more_sft": Arm(more_sft, (5e-4, 1.5e-3), start="sft"),
  }


def _figures(workdir: Path) -> runs.Figures:
  report = read_json(workdir / "results.json")["report"]
  figures = {name: report["all_inputs"][name] for name in ("agreement", "unparseable")}
  for inputs, found in report.items():
    figures |= {f"{inputs}/{x}": found["st_p3"][x] for x in ("l2", "collision_percent")}
    figures |= {f"{inputs}/{x}": found[f"st_p3_l2_{x}"] for x in ("ordinary", "exceptions")}
  return figures | {"seconds": runs.costs(workdir)["seconds"]}


def main(_: list[str]) -> None:
  root = Path(_WORKDIR.value)
  found = compare(arms(), root, _SEEDS, _figures, lambda x: -x["all_inputs/l2"])
  record("driving", "make bench-driving", found)
  picture = root / f"rl/rate-{found['rates']['rl']:g}/seed-{_SEEDS[0]}/plans.png"
  shutil.copy(picture, RESULTS / "driving.png")


if __name__ == "__main__":
  app.run(main)
