"""es_quickstart, and GRPO for as many tokens, against the model that both start from."""

from pathlib import Path
from typing import Any

from absl import app, flags

import rl4reason
from benchmarks import against_base, runs
from benchmarks.record import RESULTS, record
from rl4reason.evaluation.pass_plot import plot_pass_at_k

_WORKDIR = flags.DEFINE_string("workdir", "runs/es", "Keeps the runs, so that it can resume.")
_PROBLEMS = 64


def _changes(method: str) -> dict[str, Any]:
  """GRPO gets the reward, the batch and the budget of ES, and the quick start's optimiser."""
  es, shared = rl4reason.load_config("es_quickstart"), ("reward", "steps", "max_generated_tokens")
  changes = {name: getattr(es, name) for name in (*shared, "prompts_per_step", "checkpoint_every")}
  changes |= {"sampling.max_rows": es.sampling.max_rows, "evaluation.lenient_baseline": False}
  return changes if method == "grpo" else {}


def _train(root: Path, method: str) -> runs.Figures:
  results = rl4reason.train(
    runs.part_of(f"{method}_quickstart", [], _changes(method)), root / method
  )
  costs = runs.costs(root / method)
  return {x: results[x] for x in ("accuracy_before", "accuracy_after")} | {
    x: costs[x] for x in ("steps", "generated_tokens", "seconds")
  }


def main(_: list[str]) -> None:
  root, methods = Path(_WORKDIR.value), ("grpo", "es")
  trained = runs.on_every_core(_train, [(root, method) for method in methods])
  config = rl4reason.load_config("es_quickstart")
  config.reward = rl4reason.CorrectAnswer("last-number")
  models = {"base": config.model.path} | {method: root / method for method in methods}
  problems = rl4reason.Dataset("word_problems:test", limit=_PROBLEMS)
  results = against_base.evaluate_all(config, models, problems, root / "evaluations")
  plot_pass_at_k(RESULTS / "evolution_real.png", results)
  table = {name: against_base.figures_of(found) for name, found in results.items()}
  for method, figures in zip(methods, trained, strict=True):
    table[method] |= figures
  record("evolution_real", "make bench-es-real", {"seed": 0, "problems": _PROBLEMS, **table})


if __name__ == "__main__":
  app.run(main)
