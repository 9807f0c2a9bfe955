"""pass@k of a small base model, GRPO and ES on multiplication, at equal tokens."""

import json
import random
from pathlib import Path
from typing import Any

from absl import app, flags

import rl4reason
from benchmarks import runs
from benchmarks.experiments import against_base
from benchmarks.record import RESULTS, record
from rl4reason.evaluation.plots import plot_pass_at_k
from rl4reason.runtime import settings

_WORKDIR = flags.DEFINE_string("workdir", "runs/products", "Keeps the runs, so that it can resume.")
_SEEDS = (0, 1, 2)
_SIZES = {"dev": 512, "test": 512, "train": None}
_BASE = {"method": "sft", "steps": 600, "optimizer.learning_rate": 3e-3}
_BUDGET = {"steps": 100_000, "max_generated_tokens": 500_000}
# Each was chosen on the development problems.
_METHODS: dict[str, dict[str, Any]] = {
  "grpo": {"optimizer.learning_rate": 4e-4},
  "es": {"method": "es", "sampling.temperature": 0.0, "es.sigma": 0.008, "es.alpha": 0.05}
  | {"es.population": 512, "es.teams": 64, "es.noise_rank": 1, "es.mirrored": True},
}


def write_problems(root: Path) -> None:
  """All 7,200 products of three digits by one. A guess is hardly ever right, even in 64 tries."""
  pairs = [(a, b) for a in range(100, 1000) for b in range(2, 10)]
  random.Random(0).shuffle(pairs)
  root.mkdir(parents=True, exist_ok=True)
  for split, size in _SIZES.items():
    own, pairs = pairs[:size], pairs[size:]
    rows = [{"question": f"{a}*{b}", "answer": a * b, "solution": str(a * b)} for a, b in own]
    (root / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def configured(root: Path, seed: int, changes: dict[str, Any]) -> Any:
  config = rl4reason.Config(seed=seed, checkpoint_every=1000, prompts_per_step=64)
  config.model.scratch.heads, config.model.scratch.rope_theta = 4, 100.0
  config.model.scratch.alphabet = "0123456789*\n"
  config.data.train, config.reward = root / "train.jsonl", rl4reason.CorrectAnswer("last-number")
  config.sampling.max_new_tokens, config.sampling.max_rows = 5, 512
  config.micro_batch_tokens = 768
  config.logging.tensorboard, config.logging.samples_every = False, 0
  settings.override(config, changes)
  return config


def _run(root: Path, seed: int) -> dict[str, Any]:
  models = {name: root / f"{name}/seed-{seed}" for name in ("base", *_METHODS)}
  rl4reason.train(config := configured(root, seed, _BASE), models["base"])
  for name, changes in _METHODS.items():
    start = {"model.path": models["base"]}
    rl4reason.train(configured(root, seed, changes | _BUDGET | start), models[name])
  problems = rl4reason.Dataset(root / "test.jsonl")
  return against_base.evaluate_all(config, models, problems, root / f"evaluations/seed-{seed}")


def main(_: list[str]) -> None:
  write_problems(root := Path(_WORKDIR.value))
  by_seed = runs.on_every_core(_run, [(root, seed) for seed in _SEEDS])
  names, figures, panels = [], [], dict[str, Any]()
  for seed, results in zip(_SEEDS, by_seed, strict=True):
    for name, found in results.items():
      names.append(name)
      costs = runs.costs(root / f"{name}/seed-{seed}")
      spent = {key: costs[key] for key in ("generated_tokens", "seconds")}
      figures.append(against_base.figures_of(found) | spent)
      panels.setdefault(name, {"benchmarks": {}})["benchmarks"][f"seed {seed}"] = found
  plot_pass_at_k(RESULTS / "evolution_small.png", panels)
  table = runs.over_seeds(names, figures)
  record("evolution_small", "make bench-es-small", {"seeds": _SEEDS, **table})


if __name__ == "__main__":
  app.run(main)
