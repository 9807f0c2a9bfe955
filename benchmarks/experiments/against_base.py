"""pass@k of a base model and of the runs that started from it, on the same problems."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import rl4reason

K = 64
_WITH_INTERVALS = ("pass@1", "pass@8", f"pass@{K}", "answer_entropy")


def evaluate_all(
  config: Any, models: Mapping[str, Path | str], problems: "rl4reason.Dataset", folder: Path
) -> dict[str, Any]:
  """Each model's results, at the published temperature and top-p. The first model is the base."""
  results: dict[str, Any] = {}
  for name, model in models.items():
    asked = rl4reason.EvalConfig(model, [problems], k=K, reward=config.reward, seed=config.seed)
    asked.sampling.max_new_tokens = config.sampling.max_new_tokens
    asked.sampling.max_rows = config.sampling.max_rows
    base = [found["workdir"] for found in results.values()][:1]
    results[name] = rl4reason.evaluate(asked, folder / name, against=base)
  return results


def figures_of(results: Mapping[str, Any]) -> dict[str, float]:
  figures = {name: results[name] for name in (*_WITH_INTERVALS, f"majority@{K}", "truncated")}
  for name in _WITH_INTERVALS:
    figures[f"{name}_low"], figures[f"{name}_high"] = results["intervals"][name]
  for changes in results.get("against", {}).values():
    figures |= {name: changes[name] for name in ("gained", "lost")}
  return figures
