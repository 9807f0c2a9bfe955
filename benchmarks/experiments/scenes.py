"""Trains `scenes_smolvlm`, and tests each stage on held-out scenes and with their images swapped.

A control takes as many more steps of SFT as the recipe takes of RL, on the same questions.
"""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

import rl4reason
from benchmarks.record import record
from benchmarks.runs import results_of, stage_costs
from rl4reason.evaluation.estimators import paired_difference
from rl4reason.runtime.process import configure_process
from rl4reason.workdirs.jsonl import read_rows

_DIFFERENCES = [("sft", "untrained"), ("rl", "untrained"), ("rl", "sft"), ("rl", "more_sft")]


def with_swapped_copies(examples: list[rl4reason.Example]) -> list[rl4reason.Example]:
  """Returns the examples, and then each again with the next one's image."""
  others = examples[1:] + examples[:1]
  pairs = zip(examples, others, strict=True)
  return examples + [dataclasses.replace(x, images=other.images) for x, other in pairs]


def _verdicts(run: Path, step: int) -> dict[str, np.ndarray]:
  """Returns whether each test problem was solved at a step, with its own image and with another."""
  rows = read_rows(run / "held_out" / f"{step}.jsonl")
  own, swapped = np.reshape([row["scores"]["correct"][0] for row in rows], (2, 1, -1))
  return {"own": own.astype(float), "swapped": swapped.astype(float)}


def _record(verdicts: dict[str, dict[str, np.ndarray]], figures: dict[str, Any]) -> None:
  """Records the accuracies and the paired differences of the models that are tested so far."""
  for images in ("own", "swapped"):
    scores = {name: found[images] for name, found in verdicts.items()}
    figures[images] = {name: found.mean() for name, found in scores.items()}
    for ours, theirs in _DIFFERENCES:
      if theirs in scores:
        difference = paired_difference([scores[ours]], [scores[theirs]])
        figures[images][f"{ours}_minus_{theirs}"] = vars(difference)
  record("scenes_smolvlm", "make bench-scenes", figures)


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--workdir", type=Path, default=Path("runs/bench-scenes"))
  args = parser.parse_args()
  configure_process()
  config: Any = rl4reason.load_config("scenes_smolvlm")
  test = config.data.eval()
  config.data.eval = with_swapped_copies(test)
  sft, rl = config.stages
  last_step = config.steps + rl.steps

  results_of(config, recipe := args.workdir / "recipe")
  ends = {"untrained": 0, "sft": config.steps, "rl": last_step}
  verdicts = {name: _verdicts(recipe, step) for name, step in ends.items()}
  costs = {stage.name: stage_costs(recipe, stage.name) for stage in config.stages}
  figures = {"seed": config.seed, "problems": len(test), "costs": costs}
  _record(verdicts, figures)

  changes = {**sft.changes, "data.train": config.data.train}
  config.stages = [sft, rl4reason.Stage("more_sft", changes, steps=rl.steps)]
  rl4reason.train(config, control := args.workdir / "control", fork=f"{recipe}:sft")
  verdicts["more_sft"] = _verdicts(control, last_step)
  costs["more_sft"] = stage_costs(control, "more_sft")
  _record(verdicts, figures)


if __name__ == "__main__":
  main()
