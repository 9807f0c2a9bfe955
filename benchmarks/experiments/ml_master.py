"""ML-Master beside other search policies, with one proposer and as many executions.

Each script's outcome is cached. The scripts are our grammar's own, so they run in this process.
"""

import contextlib
import dataclasses
import functools
import itertools
import random
import statistics
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from absl import app
from scipy import stats

from benchmarks import runs
from benchmarks.experiments.ml_master_tables import write_table
from benchmarks.record import record
from rl4reason.ml_master import final_submission, submissions, tables
from rl4reason.ml_master.coder import CoderContext, Proposal
from rl4reason.ml_master.final_submission import best_ensemble
from rl4reason.ml_master.folds import Fold
from rl4reason.ml_master.grammar import Proposer
from rl4reason.ml_master.inputs import write_task
from rl4reason.ml_master.task import FolderTask
from rl4reason.ml_master.tree import Node, Result, Tree, TreeConfig
from rl4reason.runtime.settings import digest

_WORKDIR = Path("runs/ml_master")
_TABLES, _SPLITS = ("segment", "phoneme", "vehicle"), (4, 5)  # Lower splits were for development.
_EXECUTIONS, _WORKERS = 30, 3
# The chance that any script fails, whoever asked for it. In the logs that the paper's authors
# published, 57% of all scripts did.
_FAULT_RATES = (0.0, 0.57)
_FAULT = "undefined_name\n"

Make = Callable[[CoderContext], Result]


class _Outcomes:
  """Runs scripts on one split of a table, and keeps what they predict on disk."""

  def __init__(self, name: str, split: int, scratch: Path) -> None:
    write_table(name, split, scratch / "table.csv")
    write_task(scratch / "table.csv", "label", scratch / "task", "log_loss")
    (scratch / "submission").mkdir()
    self.task = FolderTask(scratch / "task", scratch, "log_loss")
    self._scratch, self._store = scratch, _WORKDIR.absolute() / f"{name}-{split}"
    self._store.mkdir(parents=True, exist_ok=True)

  def validate(self, code: str) -> tuple[float, np.ndarray]:
    """Returns a script's validation loss, and its predictions for the validation rows."""
    judged: list[Any] = [fold.judge(self._run(code, fold), "") for fold in self.task.folds]
    return statistics.fmean(x.score for x in judged), np.concatenate(
      [x.predictions for x in judged]
    )

  def test(self, scripts: list[str]) -> float:
    """Returns the test loss of the scripts' average, after each is fitted on all training rows."""
    whole, metric = self.task.refit, self.task.metric
    assert whole and metric
    found = [tables.parse(whole.final(self._run(code, whole))) for code in scripts]
    targets = whole.sample.targets
    mean = final_submission.combine([submissions.as_matrix(metric, x, targets) for x in found])
    table = found[0] | dict(zip(targets, mean.T, strict=True))
    return self.task.report(tables.written(table))["test_score"]

  def _run(self, code: str, fold: Fold) -> bytes:
    folder = fold.inputs["train.csv"].parent
    if not (stored := self._store / f"{digest(code)}-{folder.name}.csv").exists():
      with contextlib.chdir(self._scratch), warnings.catch_warnings(action="ignore"):
        Path("input").unlink(missing_ok=True)
        Path("input").symlink_to(folder)
        exec(code, {})
        stored.write_bytes(Path("submission/submission.csv").read_bytes())
    return stored.read_bytes()


def _ml_master(make: Make, budget: int, rng: random.Random, any_pipeline: Any) -> None:
  """Its workers finish in the order in which they began."""
  tree, busy = Tree(TreeConfig(), budget, lower_is_better=True), list[tuple[Node, CoderContext]]()
  for _ in range(budget):
    while len(busy) < _WORKERS and (parent := tree.reserve()):
      busy.append((parent, CoderContext.of(parent)))
    if busy:
      parent, brief = busy.pop(0)
      tree.add(parent, make(brief))


def _grow(
  choose: Callable[[list[Node], random.Random], Node],
  make: Make,
  budget: int,
  rng: random.Random,
  _: Any,
) -> None:
  nodes = [Node(0)]
  for number in range(1, budget + 1):
    parent = choose(nodes, rng)
    # These remember every earlier attempt, as AIDE does.
    brief = dataclasses.replace(
      CoderContext.of(parent), siblings=[x.result for x in nodes[1:] if not x.is_buggy]
    )
    nodes.append(Node(number, parent, make(brief)))
    parent.children.append(nodes[-1])


def _aide(nodes: list[Node], rng: random.Random) -> Node:
  leaves = [x for x in nodes if x.is_buggy and not x.children and x.debug_depth <= 3]
  if len(nodes[0].children) < 5:
    return nodes[0]
  if leaves and rng.random() < 0.5:
    return rng.choice(leaves)
  working = [x for x in nodes[1:] if not x.is_buggy]
  return min(working, key=lambda x: x.result.metric or 0, default=nodes[0])


def _random_search(make: Make, budget: int, rng: random.Random, any_pipeline: Any) -> None:
  for _ in range(budget):
    any_pipeline()


_POLICIES: dict[str, Callable[[Make, int, random.Random, Any], None]] = {
  "ml_master": _ml_master,
  "aide": functools.partial(_grow, _aide),
  "independent_drafts": functools.partial(_grow, lambda nodes, rng: nodes[0]),
  "random_search": _random_search,
}


def _search(outcomes: _Outcomes, policy: str, fault_rate: float, seed: int) -> dict[str, float]:
  """Returns the test loss of a search's best script, and that of the ensemble that it hands in."""
  grammar, rng, found = outcomes.task.grammar, random.Random(seed), []
  assert grammar
  proposer = Proposer(grammar)
  faults = iter(np.random.default_rng(seed).random(_EXECUTIONS) < fault_rate)

  def execute(proposal: Proposal) -> Result:
    if next(faults):
      return Result(proposal.plan, _FAULT + proposal.code, fault="NameError")
    found.append((*outcomes.validate(proposal.code), proposal.code))
    return Result(proposal.plan, proposal.code, metric=found[-1][0])

  def make(brief: CoderContext) -> Result:
    return execute(proposer(brief, rng.getrandbits(31)))

  def any_pipeline() -> None:
    execute(Proposal("", grammar.script(proposer.random(rng))))

  _POLICIES[policy](make, _EXECUTIONS, rng, any_pipeline)
  best = [min(found, key=lambda x: x[0])[2]]
  chosen = best_ensemble(outcomes.task, {n: x[1] for n, x in enumerate(found)})
  members = (
    [found[n][2] for n, weight in chosen[0].items() for _ in range(weight)] if chosen else best
  )
  return {"best_script": outcomes.test(best), "ensemble": outcomes.test(members)}


def _gains(name: str, split: int) -> dict[str, float]:
  """Returns the percentage of an untuned random forest's test loss that each search saves."""
  with tempfile.TemporaryDirectory() as scratch:
    outcomes, gains = _Outcomes(name, split, Path(scratch)), {}
    grammar = outcomes.task.grammar
    assert grammar
    forest = outcomes.test([grammar.script(Proposer(grammar).plain("forest"))])
    for rate, policy in itertools.product(_FAULT_RATES, _POLICIES):
      seed = 10 * _TABLES.index(name) + split
      for handed_in, loss in _search(outcomes, policy, rate, seed).items():
        gains[f"faults={rate}/{handed_in}/{policy}"] = 100 * (1 - loss / forest)
  return gains


def _interval(values: np.ndarray) -> list[float]:
  """Returns the mean over the splits, and its 95% interval."""
  half = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
  return [round(float(values.mean() + x), 1) for x in (0, -half, half)]


def main(_: list[str]) -> None:
  found = runs.on_every_core(_gains, list(itertools.product(_TABLES, _SPLITS)))
  gains, figures = {key: np.array([x[key] for x in found]) for key in found[0]}, {}
  for key, own in gains.items():
    ours, by_table = gains[f"{key.rpartition('/')[0]}/ml_master"], own.reshape(len(_TABLES), -1)
    figures[key] = {
      "test_gain": _interval(own),
      "ml_master_ahead_by": _interval(ours - own),
      "test_gain_by_table": dict(zip(_TABLES, by_table.mean(1).round(1).tolist(), strict=True)),
    }
  record("ml_master", "make bench-ml-master", {"executions": _EXECUTIONS, **figures})


if __name__ == "__main__":
  app.run(main)
