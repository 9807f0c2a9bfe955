"""Low-rank ES against GRPO on SVAMP, from one start, with a binary reward and as many tokens.

GRPO's runs are those of `svamp_methods`. ES tries as many step sizes as GRPO tries learning rates.
"""

from pathlib import Path
from typing import Any

import numpy as np

import rl4reason
from benchmarks import runs
from benchmarks.experiments import svamp_methods
from benchmarks.experiments import svamp_setup as svamp
from benchmarks.record import record

K = 64
_PROBLEMS = slice(200, 300)  # The first of the untouched ones.
_STEP_SIZES = (0.016, 0.048)
_REPORTED = (1, 2, 4, 8, 16, 32, 64)


def _workdir(root: Path, step_size: float) -> Path:
  return root / f"es/alpha-{step_size:g}"


def _tuning_score(data: Path, root: Path, step_size: float, tokens: int) -> float:
  """Trains ES with `es_quickstart`'s population, and returns its pass@1 on the tuning problems."""
  config, quickstart = svamp.recipe(data), rl4reason.load_config("es_quickstart")
  config.stages, config.model.path, config.data.eval = (), root / "start", None
  config.method, config.es, config.prompts_per_step = "es", quickstart.es, quickstart.es.teams
  config.es.alpha, config.max_generated_tokens = step_size, tokens
  config.seed = 1  # ES then draws the examples in the same order as GRPO's first run.
  runs.results_of(config, _workdir(root, step_size))
  return svamp.tuning_score(data, _workdir(root, step_size))


def _test(data: Path, weights: Path) -> np.ndarray:
  """Returns pass@k [1, problems, K], at the temperature and top-p of arXiv:2608.12679."""
  return svamp.sampled_pass_at_k(data, weights, _PROBLEMS, K, top_p=0.95)[None]


def _best(scores: dict[float, float]) -> float:
  return max(scores, key=scores.__getitem__)


def main() -> None:
  args = svamp.arguments(__doc__)
  data, root = args.data, args.workdir
  runs.on_every_core(svamp.brief_start, [(data, root)])

  jobs: list[Any] = [(data, root, ("grpo", rate, 0)) for rate in svamp_methods.RL_RATES]
  found = runs.on_every_core(svamp_methods.tuning_score, jobs)
  tuning = {"grpo": dict(zip(svamp_methods.RL_RATES, found, strict=True))}
  trial = "grpo", _best(tuning["grpo"]), 0
  costs = {"grpo": svamp_methods.train(data, root, trial)}

  jobs = [(data, root, size, int(costs["grpo"]["generated_tokens"])) for size in _STEP_SIZES]
  tuning["es"] = dict(zip(_STEP_SIZES, runs.on_every_core(_tuning_score, jobs), strict=True))
  models = {"start": root / "start", "grpo": svamp_methods.weights_of(root, trial)}
  models["es"] = _workdir(root, _best(tuning["es"]))
  costs["es"] = runs.costs(models["es"])

  found = runs.on_every_core(_test, [(data, weights) for weights in models.values()])
  passes = dict(zip(models, found, strict=True))
  figures: dict[str, Any] = {"problems": found[0].shape[1], "tuning": tuning, "costs": costs}
  for name, x in passes.items():
    figures[name] = {f"pass@{k}": x[..., k - 1].mean() for k in _REPORTED}
  for ours, theirs in (("grpo", "start"), ("es", "start"), ("es", "grpo")):
    figures[f"{ours}_minus_{theirs}"] = {
      f"pass@{k}": svamp.difference(passes[ours][..., k - 1], passes[theirs][..., k - 1])
      for k in _REPORTED
    }
  record("svamp_evolution", "make bench-svamp-es", figures)


if __name__ == "__main__":
  main()
