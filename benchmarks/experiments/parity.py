"""AdaBack beside R3, GRPO and SFT on `adaback_parity_24`, each from its seed's warm-up."""

from pathlib import Path
from typing import Any

import rl4reason
from benchmarks import runs
from benchmarks.study import Job, Study

_NAME = "adaback_parity_24"
_SFT = {"method": "sft", "guide": "none"}
_BRIEF_STEPS = 100  # Near SFT's best, after which it overfits.
_METHODS: dict[str, dict[str, Any]] = {
  "adaback": {},
  "r3": {"guide": "r3"},
  "grpo": {"guide": "none"},
  "sft_then_grpo": {"guide": "none"},
  "sft": _SFT,
}


def _run(root: Path, job: Job) -> runs.Figures:
  start = runs.shared_warm_up(_NAME, root, job.seed)
  changes = {"seed": job.seed, "model.path": start, "data.eval": f"parity_24:{job.split}"}
  changes |= {"evaluation.every": 0, "logging.rollouts_every": 0, "logging.pictures": False}
  config = runs.part_of(_NAME, ["rl"], _METHODS[job.method] | changes | job.changes)
  if job.method == "sft_then_grpo":
    config.stages = [rl4reason.Stage("sft", dict(_SFT), _BRIEF_STEPS), *config.stages]
  results = runs.results_of(config, workdir := job.workdir(root))
  figures = {name: results[name] for name in ("accuracy_after", "forced_accuracy")}
  return figures | {"warm_up_steps": runs.costs(start)["steps"]} | runs.costs(workdir)


if __name__ == "__main__":
  rates = [{"optimizer.learning_rate": x} for x in (3e-4, 6e-4)]
  lengths = [{"stages.rl.steps": x} for x in (_BRIEF_STEPS, 1000)]
  Study(
    "parity",
    "make bench-parity",
    _run,
    trials={name: lengths if name == "sft" else rates for name in _METHODS},
    seeds={name: range(1, 11 if name == "adaback" else 4) for name in _METHODS},
    score=lambda figures: figures["forced_accuracy"],
  ).main()
