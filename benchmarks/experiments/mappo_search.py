"""Tunes MAPPO and IPPO for 50,000 environment steps, then runs the best setting with new seeds."""

import dataclasses
import functools
import itertools
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

from absl import app, flags

import rl4reason
from benchmarks import runs
from benchmarks.experiments.mappo import Ppo, Settings
from benchmarks.record import record
from rl4reason.matwm.envs import make_env
from rl4reason.runtime.files import read_json, write_json

_WORKDIR = flags.DEFINE_string("workdir", "runs/mappo", "Keeps the scores, so that it can resume.")
_TASKS = flags.DEFINE_list("tasks", "smax_3m,smax_2s3z,smax_8m,simple_spread", "Each is recorded.")
ENV_STEPS, _EPISODES = 50_000, 200
_DRAWS, _FINALISTS = 6, 3  # Settings are drawn for each critic and length of rollout.
_TUNING_SEEDS, SEEDS = (0, 100), (1, 2, 3)
_CHOICES: dict[str, Any] = {
  "learning_rate": (5e-4, 1e-3, 2e-3, 4e-3),
  "epochs": (4, 8, 15),
  "entropy": (3e-3, 1e-2, 3e-2),
  "discount": (0.9, 0.95, 0.99),
  "gae_lambda": (0.8, 0.95),
}


def _candidates() -> list[Settings]:
  rng, kinds = random.Random(0), itertools.product((True, False), (200, 500), range(_DRAWS))
  return [
    Settings(centralised, rollout, **{name: rng.choice(x) for name, x in _CHOICES.items()})
    for centralised, rollout, _ in kinds
  ]


@functools.cache
def _ppo(task: str, centralised: bool, rollout: int) -> Ppo:
  config: Any = rl4reason.load_config(f"matwm_{task}")
  return Ppo(make_env(config.env), centralised, rollout)


def scores_of(
  root: Path, task: str, settings: Settings, seed: int, env_steps: int = ENV_STEPS
) -> dict[str, Any]:
  """Returns the scores of one run, which are kept under `root`."""
  name = "_".join(map(str, dataclasses.astuple(settings)))
  path = root / task / str(env_steps) / f"{name}_seed-{seed}.json"
  if not path.exists():
    path.parent.mkdir(parents=True, exist_ok=True)
    ppo = _ppo(task, settings.centralised, settings.rollout)
    write_json(path, {"seed": seed} | ppo.run(settings, seed, env_steps, _EPISODES))
  return read_json(path)


def _search(root: Path, task: str) -> dict[str, Any]:
  """Every candidate gets one seed, and the best few a second."""
  scores, (first, second) = functools.partial(scores_of, root, task), _TUNING_SEEDS
  returns = {x: [scores(x, first)["return"]] for x in _candidates()}
  finalists = sorted(returns, key=lambda x: -returns[x][0])[:_FINALISTS]
  for finalist in finalists:
    returns[finalist].append(scores(finalist, second)["return"])
  best = max(finalists, key=lambda x: sum(returns[x]))
  seeds = [scores(best, seed) for seed in SEEDS]
  return {
    "median": runs.median_scores(seeds),
    "settings": dataclasses.asdict(best),
    "runs": seeds,
    "search": {str(dataclasses.astuple(x)): found for x, found in returns.items()},
  }


def record_each(name: str, run: Callable[[Path, str], dict[str, Any]], tasks: list[str]) -> None:
  """Calls `run(workdir, task)` for each task, one to a core, and records it as `name`_`task`."""
  jobs = [(Path(_WORKDIR.value), task) for task in tasks]
  for task, found in zip(tasks, runs.on_every_core(run, jobs), strict=True):
    record(f"{name}_{task}", "make bench-mappo", found)


def main(_: list[str]) -> None:
  record_each("mappo", _search, _TASKS.value)


if __name__ == "__main__":
  app.run(main)
