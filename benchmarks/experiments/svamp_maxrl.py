"""MaxRL under the protocol of `svamp_methods`: the same start, FLOPs and problems."""

from pathlib import Path

import filelock

from benchmarks import runs
from benchmarks.experiments import svamp_methods
from benchmarks.experiments import svamp_setup as svamp
from benchmarks.study import Job, Study


def _run(data: Path, root: Path, job: Job) -> runs.Figures:
  with filelock.FileLock(root / "start.lock"):
    weights, costs = svamp.brief_start(data, root), {}
  if job.method != "start":
    trial = job.method, job.changes["optimizer.learning_rate"], job.seed
    weights, costs = svamp_methods.weights_of(root, trial), svamp_methods.train(data, root, trial)
  if job.split == "dev":
    return {"pass@1": svamp.tuning_score(data, weights)} | costs
  found = svamp.sampled_pass_at_k(data, weights, svamp.UNTOUCHED, svamp_methods.K).mean(0)
  return {"pass@1": found[0], f"pass@{svamp_methods.K}": found[-1]} | costs


if __name__ == "__main__":
  Study(
    "svamp_maxrl",
    "make bench-svamp-maxrl",
    _run,
    trials={
      "start": [{}],
      "maxrl": [{"optimizer.learning_rate": 3e-5}],  # The rate that GRPO chose.
    },
    seeds={"start": [0], "maxrl": [0]},
    score=lambda figures: figures["pass@1"],
    reads_data=True,
  ).main()
