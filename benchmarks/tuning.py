"""Compares methods fairly: each gets as many learning rates on development data, then new seeds."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import rl4reason
from benchmarks import runs

TUNING_SEED = 0


@dataclasses.dataclass(frozen=True)
class Arm:
  """One method of a comparison.

  Attributes:
    config: its stages. `data.eval` is a generator with a `split`, such as `Mazes` or `Roads`.
    rates: the learning rates to try. Each is given to all the stages.
    start: the arm whose weights it continues from, or None to train from scratch.
  """

  config: "rl4reason.Config"
  rates: Sequence[float]
  start: str | None = None


def compare(
  arms: Mapping[str, Arm],
  root: Path,
  seeds: Sequence[int],
  figures_of: Callable[[Path], runs.Figures],
  score: Callable[[runs.Figures], float],
) -> dict[str, Any]:
  """Chooses each arm's rate on the dev split, and then trains it with `seeds` for the test split.

  Args:
    arms: the methods by name. An arm's `start` must itself start from scratch.
    root: keeps the runs, so that the comparison can resume.
    seeds: those of the reported runs.
    figures_of: reads a finished run's figures from its workdir.
    score: rates those figures. The trial with the highest score wins.

  Returns:
    The `trials` with their scores, the chosen `rates`, and each arm's figures over the seeds.
  """
  rates: dict[str, float] = {}

  def workdir(name: str, rate: float, seed: int) -> Path:
    return root / name / f"rate-{rate:g}" / f"seed-{seed}"

  def train(jobs: Sequence[tuple[str, float, int]], split: str) -> list[runs.Figures]:
    configs = [_configured(arms[name].config, rate, seed, split) for name, rate, seed in jobs]
    for config, (name, _, seed) in zip(configs, jobs, strict=True):
      if start := arms[name].start:
        config.model.path = workdir(start, rates[start], seed)
    folders = [workdir(*job) for job in jobs]
    runs.on_every_core(runs.results_of, list(zip(configs, folders, strict=True)))
    return list(map(figures_of, folders))

  rounds = [[x for x in arms if not arms[x].start], [x for x in arms if arms[x].start]]
  trials: dict[str, dict[str, float]] = {name: {} for name in arms}
  for names in filter(None, rounds):
    jobs = [(name, rate, TUNING_SEED) for name in names for rate in arms[name].rates]
    for (name, rate, _), figures in zip(jobs, train(jobs, "dev"), strict=True):
      trials[name][f"{rate:g}"] = round(score(figures), 4)
    rates |= {name: float(max(trials[name], key=trials[name].__getitem__)) for name in names}

  table: dict[str, Any] = {}
  for names in filter(None, rounds):
    jobs = [(name, rates[name], seed) for name in names for seed in seeds]
    table |= runs.over_seeds([name for name, _, _ in jobs], train(jobs, "test"))
  return {"seeds": list(seeds), "trials": trials, "rates": rates, **table}


def _configured(config: "rl4reason.Config", rate: float, seed: int, split: str) -> Any:
  own: Any = copy.deepcopy(config)
  own.seed, own.data.eval.split, own.logging.tensorboard = seed, split, False
  for stage in own.stages:
    stage.changes = {**stage.changes, "optimizer.learning_rate": rate}
  return own
