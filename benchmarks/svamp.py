"""Trains `svamp_programs`, and evaluates the end of each stage greedily on all of SVAMP."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

import rl4reason
from benchmarks.record import record
from rl4reason.evaluation.paired import paired_difference
from rl4reason.runtime.metrics import read_rows
from rl4reason.runtime.process import configure_process


def _verdicts(config: rl4reason.Config, workdir: Path, stage: str) -> np.ndarray:
  """Returns whether the checkpoint at the end of `stage` solves each test problem."""
  assert config.data.eval is not None
  evaluation = rl4reason.EvalConfig(workdir / "run", [config.data.eval], checkpoint=stage)
  evaluation.reward, evaluation.sampling.temperature = config.reward, 0.0
  rl4reason.evaluate(evaluation, workdir / stage)
  rows = read_rows(workdir / stage / "responses.jsonl")
  return np.array([row["scores"]["correct"][0] for row in rows], float)


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--data", type=Path, required=True)
  parser.add_argument("--workdir", type=Path, default=Path("runs/bench-svamp"))
  args = parser.parse_args()
  configure_process()
  config, folder = rl4reason.load_config("svamp_programs"), args.data / "math/svamp_programs"
  config.data.train, config.data.eval = folder / "train.json", folder / "test.json"
  results = rl4reason.train(config, args.workdir / "run")
  metrics, tuned = read_rows(args.workdir / "run/metrics.jsonl"), results["eval_problems"]

  figures: dict[str, Any] = {"seed": config.seed, "untrained_tuning": results["accuracy_before"]}
  untouched = {}
  for stage in results["stages"]:
    verdicts = _verdicts(config, args.workdir, stage)
    steps, untouched[stage] = [row for row in metrics if row["stage"] == stage], verdicts[tuned:]
    figures[stage] = {
      "steps": len(steps),
      "minutes": round(sum(row["seconds"] for row in steps) / 60, 1),
      "tuning": verdicts[:tuned].mean(),
      "untouched": untouched[stage].mean(),
      "all": verdicts.mean(),
    }
    if stage != "sft":
      found = paired_difference([untouched[stage][None]], [untouched["sft"][None]])
      figures[stage]["untouched_minus_sft"] = vars(found)
    record("svamp", "make bench-svamp", figures)


if __name__ == "__main__":
  main()
