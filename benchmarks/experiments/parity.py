"""AdaBack beside R3, GRPO and SFT on `adaback_parity_24`, each from its seed's warm-up."""

from pathlib import Path
from typing import Any

from benchmarks import runs
from benchmarks.study import Job, Study

_NAME = "adaback_parity_24"
_BEST_STEPS = 100  # After about as many, SFT overfits.
_METHODS: dict[str, dict[str, Any]] = {
  "adaback": {},
  "r3": {"guide": "r3"},
  "grpo": {"guide": "none"},
  "sft_then_grpo": {"guide": "none", "stages.sft.steps": _BEST_STEPS},
  "sft": {"stages.sft.steps": _BEST_STEPS},
  "long_sft": {"stages.sft.steps": 600},
}


def _run(root: Path, job: Job) -> runs.Figures:
  start = runs.shared_warm_up(_NAME, root, job.seed)
  changes = {"seed": job.seed, "model.path": start, "data.eval": f"parity_24:{job.split}"}
  changes |= {"evaluation.every": 0, "logging.rollouts_every": 0, "logging.pictures": False}
  stages = ["sft"] if job.method.endswith("sft") else ["sft", "rl"]
  config = runs.part_of(_NAME, stages, _METHODS[job.method] | changes | job.changes)
  results = runs.results_of(config, workdir := job.workdir(root))
  figures = {name: results[name] for name in ("accuracy_after", "forced_accuracy")}
  return figures | {"warm_up_steps": runs.costs(start)["steps"]} | runs.costs(workdir)


if __name__ == "__main__":
  Study(
    "parity",
    "make bench-parity",
    _run,
    trials={name: [{}] for name in _METHODS},
    seeds={name: range(11, 21 if name == "adaback" else 14) for name in _METHODS},
    score=lambda figures: figures["forced_accuracy"],
  ).main()
