"""Trains `svamp_programs`, and evaluates the end of each stage greedily on all of SVAMP.

A control continues SFT for as many minutes as the recipe spends on GRPO.
"""

import statistics
from pathlib import Path
from typing import Any

import numpy as np

import rl4reason
from benchmarks.experiments import svamp_setup as svamp
from benchmarks.record import record
from benchmarks.runs import stage_costs
from rl4reason.runtime.process import configure_process
from rl4reason.workdirs.jsonl import read_rows

_CONTROL_RATE = 1e-4


def _control(sft: rl4reason.Stage, recipe_run: Path) -> rl4reason.Stage:
  """Returns a stage of further SFT that takes as long as the finished recipe's GRPO did."""
  rows = read_rows(recipe_run / "metrics.jsonl")
  seconds = {name: [x["seconds"] for x in rows if x["stage"] == name] for name in ("sft", "rl")}
  steps = round(sum(seconds["rl"]) / statistics.median(seconds["sft"]))
  changes = {"optimizer.learning_rate": _CONTROL_RATE, "optimizer.decay_steps": steps}
  return rl4reason.Stage("more_sft", sft.changes | changes, steps)


def main() -> None:
  args = svamp.arguments(__doc__)
  configure_process()
  config, untouched = svamp.recipe(args.data), dict[str, np.ndarray]()
  is_distracting = svamp.kinds(args.data)["distracting"]
  figures: dict[str, Any] = {"seed": config.seed, "distracting_problems": int(is_distracting.sum())}

  def train_and_record(*stages: rl4reason.Stage) -> None:
    name, config.stages = stages[-1].name, stages
    run, parent = args.workdir / name, None if name == "sft" else args.workdir / "sft"
    figures["untrained_tuning"] = rl4reason.train(config, run, fork=parent)["accuracy_before"]
    verdicts = svamp.greedy_verdicts(args.data, run)
    figures[name] = stage_costs(run, name) | {
      "tuning": verdicts[:, svamp.TUNING].mean(),
      "untouched": verdicts[:, svamp.UNTOUCHED].mean(),
      "all": verdicts.mean(),
      "distracting": verdicts[:, is_distracting].mean(),
      "others": verdicts[:, ~is_distracting].mean(),
    }
    untouched[name] = verdicts[:, svamp.UNTOUCHED]
    for ours, theirs in (("rl", "sft"), ("more_sft", "sft"), ("rl", "more_sft")):
      if {ours, theirs} <= untouched.keys():
        figures[f"{ours}_minus_{theirs}"] = svamp.difference(untouched[ours], untouched[theirs])
    record("svamp", "make bench-svamp", figures)

  sft, rl = config.stages
  train_and_record(sft)
  train_and_record(sft, rl)
  train_and_record(sft, _control(sft, args.workdir / "rl"))


if __name__ == "__main__":
  main()
