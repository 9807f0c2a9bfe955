"""Every method on `grpo_skipping_expert`, each from its seed's warm-up."""

from pathlib import Path
from typing import Any

import rl4reason
from benchmarks import runs
from benchmarks.study import Job, Study

_NAME = "grpo_skipping_expert"
# The steps and the batch of SFT: about as many FLOPs as BREAD spends, and six times as many.
_SFT = {"sft_then_grpo": (1600, 32), "long_sft_then_grpo": (2000, 128)}
_METHODS: dict[str, dict[str, Any]] = {
  "bread": {"guide": "bread", "guide.placement": "answer"},
  "r3": {"guide": "r3"},
  "adaback": {"guide": "adaback"},
  "luffy": {"guide": "luffy", "objective": "luffy"},
  "grpo": {},
  **{name: {} for name in _SFT},
}


def _run(root: Path, job: Job) -> runs.Figures:
  start = runs.shared_warm_up(_NAME, root, job.seed)
  changes = {"seed": job.seed, "model.path": start, "data.eval": f"chains:{job.split}"}
  config = runs.part_of(_NAME, ["rl"], _METHODS[job.method] | changes)
  if job.method in _SFT:  # The rate that it tunes is SFT's.
    steps, batch = _SFT[job.method]
    sft = {"method": "sft", "prompts_per_step": batch, "optimizer.warmup_steps": 20}
    config.stages = [rl4reason.Stage("sft", sft, steps), *config.stages]
  config.stages[0].changes |= job.changes
  config.checkpoint_every, config.evaluation.every, config.logging.rollouts_every = 1000, 50, 0
  results = runs.results_of(config, workdir := job.workdir(root))
  figures = {f"accuracy_after_{name}": x["accuracy"] for name, x in results["stages"].items()}
  figures |= {"best_step": results["best_step"], "warm_up_steps": runs.costs(start)["steps"]}
  if job.method in _SFT:
    figures["sft_flops"] = runs.costs(workdir, "sft")["flops"]
  return figures | runs.costs(workdir)


if __name__ == "__main__":
  rates = {x: (1e-3, 3e-3) if x in _SFT else (5e-4, 1e-3) for x in _METHODS}
  Study(
    "skipping_expert",
    "make bench-skipping-expert",
    _run,
    trials={name: [{"optimizer.learning_rate": x} for x in own] for name, own in rates.items()},
    seeds=dict.fromkeys(_METHODS, range(11, 16)) | {"long_sft_then_grpo": ()},
    score=lambda figures: (figures["accuracy_after_rl"], -figures["traces_used"]),
  ).main()
