"""pass@k along the training of ES, GRPO and MaxRL on `es_products`, each from its seed's base."""

from pathlib import Path
from typing import Any

from benchmarks import runs
from benchmarks.study import Job, Study
from rl4reason.workdirs.jsonl import read_rows

_NAME = "es_products"
_RL = {"method": "rl", "steps": 160, "evaluation.k_every": 20}
_METHODS: dict[str, dict[str, Any]] = {
  "es": {"method": "es", "evaluation.k_every": 1500},
  "grpo": _RL,
  "maxrl": _RL | {"objective": "maxrl"},
}
_ES_TUNING_STEPS = 1500


def _run(root: Path, job: Job) -> dict[str, Any]:
  start = runs.shared_warm_up(_NAME, root, job.seed)
  changes = {"seed": job.seed, "model.path": start, "data.eval": f"products:{job.split}"}
  changes |= {"evaluation.k": 64, "evaluation.sampling.max_rows": 512, "evaluation.every": 0}
  changes |= {"logging.rollouts_every": 0, "logging.samples_every": 0}
  if job.split == "dev":
    changes |= {"evaluation.k": 8} | ({"steps": _ES_TUNING_STEPS} if job.method == "es" else {})
  config = runs.part_of(_NAME, [], _METHODS[job.method] | changes | job.changes)
  runs.results_of(config, workdir := job.workdir(root))
  rows = read_rows(workdir / "evaluations.jsonl")
  curves = {
    x: [row[x] for row in rows] for x in ("step", "pass@1", "pass@8", "pass@64") if x in rows[0]
  }
  return curves | runs.costs(workdir)


if __name__ == "__main__":
  rates = [{"optimizer.learning_rate": x} for x in (2e-4, 4e-4)]
  Study(
    "products",
    "make bench-products",
    _run,
    trials={"es": [{"es.alpha": x} for x in (0.016, 0.025)], "grpo": rates, "maxrl": rates},
    seeds=dict.fromkeys(_METHODS, (1,)),
    score=lambda figures: figures["pass@1"][-1],
  ).main()
