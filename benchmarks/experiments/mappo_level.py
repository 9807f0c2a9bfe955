"""Doubles the steps of MAPPO's tuned setting until its median win rate reaches that of MATWM."""

from pathlib import Path
from typing import Any

from absl import app, flags

from benchmarks import runs
from benchmarks.experiments.mappo import Settings
from benchmarks.experiments.mappo_search import ENV_STEPS, SEEDS, record_each, scores_of
from benchmarks.record import RESULTS
from rl4reason.runtime.files import read_json

_MAPS = flags.DEFINE_list("maps", "smax_3m,smax_2s3z,smax_8m", "Each gets a record of its own.")
_BUDGETS = (100_000, 200_000, 400_000, 800_000)


def _catch_up(root: Path, task: str) -> dict[str, Any]:
  """Returns the first budget of steps at which MAPPO matches MATWM, with each budget's scores.

  Each budget is a new run, so that its learning rate decays over all of its steps.
  """
  target = read_json(RESULTS / f"matwm_{task}.json")["median"]["win_rate"]
  tuned = read_json(RESULTS / f"mappo_{task}.json")
  settings, by_steps = Settings(**tuned["settings"]), dict[int, Any]()
  steps, median = ENV_STEPS, tuned["median"]
  for budget in _BUDGETS:
    if median["win_rate"] >= target:
      break
    seeds = [scores_of(root, task, settings, seed, budget) for seed in SEEDS]
    steps, median = budget, runs.median_scores(seeds)
    by_steps[steps] = {"median": median, "runs": seeds}
  level = median["win_rate"] >= target
  return {"target": target, "level": level, "env_steps": steps, "median": median, "all": by_steps}


def main(_: list[str]) -> None:
  record_each("mappo_level", _catch_up, _MAPS.value)


if __name__ == "__main__":
  app.run(main)
