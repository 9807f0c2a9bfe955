"""GRPO, SFT and the four guided methods on SVAMP, from one start and for equal FLOPs.

Each method tries two learning rates, and the better one on the tuning problems is evaluated on the
untouched problems. GRPO and the two other methods that tune best are trained with two more seeds.
"""

import collections
from pathlib import Path
from typing import Any

import numpy as np

import rl4reason
from benchmarks import runs
from benchmarks.experiments import svamp_setup as svamp
from benchmarks.record import record
from rl4reason.runtime import settings
from rl4reason.runtime.files import read_json, remove, write_json

FLOPS = 4e13  # For sampling and updates together.
K = 8
_SEEDS = (0, 1, 2)
RL_RATES = (1e-5, 3e-5)
# Each method's settings, and the learning rates that it tries.
_METHODS: dict[str, tuple[dict[str, Any], tuple[float, ...]]] = {
  "grpo": ({}, RL_RATES),
  "sft": ({"method": "sft", "prompts_per_step": 32}, (1e-4, 3e-4)),
  "luffy": ({"guide": "luffy", "objective": "luffy"}, RL_RATES),
  "r3": ({"guide": "r3"}, RL_RATES),
  "adaback": ({"guide": "adaback"}, RL_RATES),
  "bread": ({"guide": "bread", "guide.placement": "answer"}, RL_RATES),
  "maxrl": ({"objective": "maxrl"}, ()),  # `svamp_maxrl` tests it.
}

Trial = tuple[str, float, int]  # A method, its learning rate and a seed.


def weights_of(root: Path, trial: Trial) -> Path:
  """Returns the folder that a trial's model is exported to."""
  return root / "methods/{}-rate-{:g}-seed-{}".format(*trial)


def train(data: Path, root: Path, trial: Trial) -> runs.Figures:
  """Trains and exports a trial's model, unless that is done, and returns its costs."""
  (method, rate, seed), weights = trial, weights_of(root, trial)
  stored = weights.with_name(f"{weights.name}-costs.json")
  if not stored.exists():
    config = svamp.recipe(data)
    config.stages, config.seed, config.model.path = (), seed, root / "start"
    config.prompts_per_step = 16
    settings.override(config, _METHODS[method][0] | {"optimizer.learning_rate": rate})
    model, costs = runs.train_for_flops(config, FLOPS)
    remove(weights)
    rl4reason.export(model, weights)
    write_json(stored, costs)
  return read_json(stored)


def tuning_score(data: Path, root: Path, trial: Trial) -> float:
  """Trains a trial, unless that is done, and returns its pass@1 on the tuning problems."""
  train(data, root, trial)
  return svamp.tuning_score(data, weights_of(root, trial))


def _test(data: Path, root: Path, trial: Trial | None) -> tuple[np.ndarray, runs.Figures]:
  """Returns pass@k [problems, K] on the untouched problems, and the costs. None is the start."""
  costs = train(data, root, trial) if trial else {}
  weights = weights_of(root, trial) if trial else root / "start"
  return svamp.sampled_pass_at_k(data, weights, svamp.UNTOUCHED, K), costs


def _table(passes: dict[str, np.ndarray], is_multi_step: np.ndarray) -> dict[str, Any]:
  """Summarises each method's pass@k [seeds, problems, K], and pairs it with the baselines'."""
  scores = {
    method: {"pass@1": x[..., 0], f"pass@{K}": x[..., -1]}
    | {"multi_step_pass@1": x[:, is_multi_step, 0], f"multi_step_pass@{K}": x[:, is_multi_step, -1]}
    for method, x in passes.items()
  }
  table: dict[str, Any] = collections.defaultdict(dict)
  for method, own in scores.items():
    for name, x in own.items():
      table[method][name] = {"mean": x.mean(), "seeds": x.mean(1).tolist()}
      for baseline in sorted({"start", "grpo", "sft"} - {method}):
        table[method][name][f"minus_{baseline}"] = svamp.difference(x, scores[baseline][name])
  return table


def main() -> None:
  args = svamp.arguments(__doc__)
  places = args.data, args.workdir
  runs.on_every_core(svamp.brief_start, [places])

  trials = [(method, rate, _SEEDS[0]) for method, (_, rates) in _METHODS.items() for rate in rates]
  found = runs.on_every_core(tuning_score, [(*places, trial) for trial in trials])
  tuning: dict[str, dict[float, float]] = collections.defaultdict(dict)
  for (method, rate, _), score in zip(trials, found, strict=True):
    tuning[method][rate] = score
  rates = {method: max(scores, key=scores.__getitem__) for method, scores in tuning.items()}
  ranked = sorted(rates, key=lambda method: -tuning[method][rates[method]])

  tested = [(method, rates[method], _SEEDS[0]) for method in rates]
  repeated = ["grpo", *[method for method in ranked if method != "grpo"][:2]]
  tested += [(method, rates[method], seed) for seed in _SEEDS[1:] for method in repeated]
  *results, (start, _) = runs.on_every_core(_test, [(*places, x) for x in [*tested, None]])
  names, passes = [method for method, _, _ in tested], collections.defaultdict(list)
  for method, (estimates, _) in zip(names, results, strict=True):
    passes[method].append(estimates)
  stacked = {"start": start[None]} | {method: np.stack(x) for method, x in passes.items()}
  is_multi_step = svamp.kinds(args.data)["multi_step"][svamp.UNTOUCHED]
  figures = {
    "start_steps": svamp.START_STEPS,
    "multi_step_problems": int(is_multi_step.sum()),
    "tuning": tuning,
    "rates": rates,
    "costs": runs.over_seeds(names, [costs for _, costs in results]),
    "scores": _table(stacked, is_multi_step),
  }
  record("svamp_methods", "make bench-svamp-methods", figures)


if __name__ == "__main__":
  main()
