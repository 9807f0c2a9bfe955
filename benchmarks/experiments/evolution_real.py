"""es_quickstart, and GRPO for as many tokens, against the model that both start from."""

from pathlib import Path
from typing import Any

from absl import app, flags

import rl4reason
from benchmarks import runs
from benchmarks.experiments import against_base
from benchmarks.record import record

_WORKDIR = flags.DEFINE_string("workdir", "runs/es", "Keeps the runs, so that it can resume.")
_METHODS = flags.DEFINE_list("methods", "grpo,es", "Each gets a record of its own.")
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
  root, methods = Path(_WORKDIR.value), _METHODS.value
  trained = runs.on_every_core(_train, [(root, method) for method in methods])
  config = rl4reason.load_config("es_quickstart")
  config.reward = rl4reason.CorrectAnswer("last-number")
  models: dict[str, Path | str] = {"base": str(config.model.path)}
  models |= {method: root / method for method in methods}
  problems = rl4reason.Dataset("word_problems:test", limit=_PROBLEMS)
  results = against_base.evaluate_all(config, models, problems, root / "evaluations")
  for method, figures in zip(methods, trained, strict=True):
    table = {name: against_base.figures_of(results[name]) for name in ("base", method)}
    table[method] |= figures
    record(
      f"evolution_real_{method}", "make bench-es-real", {"seed": 0, "problems": _PROBLEMS} | table
    )


if __name__ == "__main__":
  app.run(main)
