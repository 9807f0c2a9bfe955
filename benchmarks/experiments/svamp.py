"""Trains `svamp_programs`, and evaluates the end of each stage greedily on all of SVAMP."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

import rl4reason
from benchmarks.record import record
from benchmarks.runs import stage_costs
from rl4reason.evaluation.paired import paired_difference
from rl4reason.runtime.metrics import read_rows
from rl4reason.runtime.process import configure_process


def _verdicts(config: rl4reason.Config, run: Path) -> np.ndarray:
  """Returns whether a run's last weights solve each test problem."""
  assert config.data.eval is not None
  evaluation = rl4reason.EvalConfig(run, [config.data.eval], reward=config.reward)
  evaluation.sampling.temperature = 0.0
  rl4reason.evaluate(evaluation, folder := run.with_name(f"{run.name}-eval"))
  rows = read_rows(folder / "responses.jsonl")
  return np.array([row["scores"]["correct"][0] for row in rows], float)


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--data", type=Path, required=True)
  parser.add_argument("--workdir", type=Path, default=Path("runs/bench-svamp"))
  args = parser.parse_args()
  configure_process()
  config, folder = rl4reason.load_config("svamp_programs"), args.data / "math/svamp_programs"
  config.data.train, config.data.eval = folder / "train.json", folder / "test.json"

  figures: dict[str, Any] = {"seed": config.seed}
  stages, parent, untouched = config.stages, None, {}
  for count, stage in enumerate(stages, 1):  # Each is recorded before the next begins.
    config.stages, run = stages[:count], args.workdir / stage.name
    results, parent = rl4reason.train(config, run, fork=parent), run
    verdicts, tuned = _verdicts(config, run), results["eval_problems"]
    untouched[stage.name] = verdicts[None, tuned:]
    figures["untrained_tuning"] = results["accuracy_before"]
    figures[stage.name] = {
      **stage_costs(run, stage.name),
      "tuning": verdicts[:tuned].mean(),
      "untouched": verdicts[tuned:].mean(),
      "all": verdicts.mean(),
    }
    if stage.name != "sft":
      found = paired_difference([untouched[stage.name]], [untouched["sft"]])
      figures[stage.name]["untouched_minus_sft"] = vars(found)
    record("svamp", "make bench-svamp", figures)


if __name__ == "__main__":
  main()
