"""pass@k along the training of ES, GRPO and MaxRL on `es_products`, each from its seed's base."""

from pathlib import Path
from typing import Any

from benchmarks import runs
from benchmarks.study import Job, Study
from rl4reason.workdirs.jsonl import read_rows

_NAME = "es_products"
_RL = {"method": "rl", "steps": 200, "evaluation.k_every": 40}
_METHODS: dict[str, dict[str, Any]] = {
  "es": {"method": "es", "evaluation.k_every": 2000},
  "grpo": _RL,
  "maxrl": _RL | {"objective": "maxrl"},
}


def _run(root: Path, job: Job) -> dict[str, Any]:
  start = runs.shared_warm_up(_NAME, root, job.seed)
  changes = {"seed": job.seed, "model.path": start, "data.eval": f"products:{job.split}"}
  changes |= {"evaluation.k": 64, "evaluation.sampling.max_rows": 512, "evaluation.every": 0}
  changes |= {"logging.rollouts_every": 0, "logging.samples_every": 0}
  config = runs.part_of(_NAME, [], _METHODS[job.method] | changes | job.changes)
  runs.results_of(config, workdir := job.workdir(root))
  rows = read_rows(workdir / "evaluations.jsonl")
  curves = {name: [row[name] for row in rows] for name in ("step", "pass@1", "pass@8", "pass@64")}
  return curves | runs.costs(workdir)


if __name__ == "__main__":
  rates = [{"optimizer.learning_rate": x} for x in (2e-4, 4e-4)]
  Study(
    "products",
    "make bench-products",
    _run,
    trials={"es": [{"es.alpha": x} for x in (0.0125, 0.025)], "grpo": rates, "maxrl": rates},
    seeds=dict.fromkeys(_METHODS, range(1, 4)),
    score=lambda figures: figures["pass@1"][-1],
  ).main()
