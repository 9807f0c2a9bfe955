"""Writes a search's final submission: its best script or an ensemble, fitted on all rows.

An ensemble's choice is Caruana et al.'s (2004): add, again and again, the script that most improves
the average. It is repeated on random halves of the scripts, which keeps it from fitting noise.
"""

import collections
import contextlib
import dataclasses
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rl4reason.ml_master import tables
from rl4reason.ml_master.execution import SUBMISSION
from rl4reason.ml_master.folds import HeldOut, SelfScoredFold
from rl4reason.ml_master.submissions import Scorer
from rl4reason.ml_master.tables import InvalidTable
from rl4reason.ml_master.task import Task
from rl4reason.ml_master.tree import Tree
from rl4reason.runtime.files import write_bytes
from rl4reason.sandbox.scripts import ScriptLimits
from rl4reason.workdirs.kinds import SearchWorkdir

_MOST_CANDIDATES, _MOST_MEMBERS, _BAGS, _ROUNDS = 24, 8, 6, 6

_SCRIPT = '''\
"""Runs several scripts, and {combines} their submissions."""

import pandas as pd

TARGETS = {targets!r}
# Each script, with its weight.
MEMBERS = [
{members}]

submissions = []
for weight, script in MEMBERS:
    exec(script, {{"__name__": "__main__"}})
    table = pd.read_csv("submission/submission.csv", dtype=str, keep_default_na=False)
    keys = [name for name in table if name not in TARGETS]
    submissions += [table.sort_values(keys, kind="stable") if keys else table] * weight

result = submissions[0].copy()
for target in TARGETS:
    columns = pd.DataFrame({{n: x[target].to_numpy() for n, x in enumerate(submissions)}})
    result[target] = columns.{reduce}.to_numpy()
result.sort_index().to_csv("submission/submission.csv", index=False)
'''


def choose(
  predictions: Mapping[int, np.ndarray], loss: Callable[[np.ndarray], float]
) -> tuple[dict[int, int], float]:
  """Chooses an ensemble.

  Args:
    predictions: each node's numbers or labels for the validation rows, as [rows, targets].
    loss: the validation loss of such predictions, where lower is better.

  Returns:
    The whole-number weight of each member, and the ensemble's loss.
  """

  def loss_of(members: Sequence[int]) -> float:
    with contextlib.suppress(InvalidTable):
      return loss(combine([predictions[x] for x in members]))
    return np.inf

  distinct = {x.tobytes(): node for node, x in reversed(list(predictions.items()))}.values()
  candidates = sorted(distinct, key=lambda node: (loss_of([node]), node))[:_MOST_CANDIDATES]
  rng, counts = np.random.default_rng(0), collections.Counter[int]()
  for _ in range(_BAGS):
    bag = sorted(rng.permutation(candidates)[: max(3, len(candidates) // 2)].tolist())
    members: list[int] = []
    for _ in range(_ROUNDS):
      members.append(min(bag, key=lambda node: loss_of([*members, node])))
    counts.update(members)
  weights = dict(counts.most_common(_MOST_MEMBERS))
  return weights, loss_of(list(collections.Counter(weights).elements()))


def combine(predictions: Sequence[np.ndarray]) -> np.ndarray:
  """Returns the mean of numbers, or the most common of labels, with ties going to the first."""
  stacked = np.stack(predictions)
  if stacked.dtype.kind == "f":
    return stacked.mean(0)
  labels, codes = np.unique(stacked, return_inverse=True)
  codes = codes.reshape(stacked.shape)
  votes = np.stack([(codes == x).sum(0) for x in codes])
  return labels[np.where(votes == votes.max(0), codes, len(labels)).min(0)]


def script(members: Sequence[tuple[int, str]], targets: Sequence[str], *, are_labels: bool) -> str:
  """Returns one script that runs the members, given as (weight, code), and combines them."""
  listed = ""
  for weight, code in members:
    lines = "".join(f"        {line!r}\n" for line in code.splitlines(keepends=True))
    listed += f"    (\n        {weight},\n{lines}    ),\n"
  return _SCRIPT.format(
    combines="takes a vote on" if are_labels else "averages",
    targets=list(targets),
    members=listed,
    reduce="mode(axis=1)[0]" if are_labels else "astype(float).mean(axis=1)",
  )


def write_final_submission(
  task: Task, tree: Tree, folder: SearchWorkdir, limits: ScriptLimits, *, may_ensemble: bool
) -> dict[str, Any]:
  """Runs the final script on all rows, and returns how it was chosen, for results.json.

  If it fails there, the workdir keeps the best node's script and its submission from a fold.
  """
  assert tree.best
  found = {"validation_score": tree.best.result.metric, "ensemble": None}
  if not task.refit:
    return found | {"refitted_on_all_rows": False}

  paths = {x.number: folder.predictions / f"{x.number}.npy" for x in tree.nodes if x.result.code}
  stored = {n: np.load(x) for n, x in paths.items() if not tree.nodes[n].is_buggy and x.exists()}
  can_ensemble = may_ensemble and tree.best.number in stored and importlib.util.find_spec("pandas")
  if can_ensemble and (chosen := best_ensemble(task, stored)):
    weights, score = chosen
    members = [(weight, tree.nodes[n].result.code) for n, weight in weights.items()]
    are_labels = stored[tree.best.number].dtype.kind != "f"
    code = script(members, task.refit.sample.targets, are_labels=are_labels)
    longer = dataclasses.replace(limits, seconds=limits.seconds * len(members))
    if _refit(code, task.refit, folder, longer):
      named = {str(n): weight for n, weight in weights.items()}
      return {"validation_score": score, "ensemble": named, "refitted_on_all_rows": True}
  return found | {"refitted_on_all_rows": _refit(tree.best.result.code, task.refit, folder, limits)}


def best_ensemble(
  task: Task, predictions: Mapping[int, np.ndarray]
) -> tuple[dict[int, int], float] | None:
  """Returns an ensemble's weights and validation score, or None if one node does as well alone."""
  folds = [fold for fold in task.folds if isinstance(fold, HeldOut)]
  scorers = [Scorer(fold.metric, fold.truths) for fold in folds]
  ends = np.cumsum([tables.length(fold.truths) for fold in folds])[:-1]
  sign = 1 if task.lower_is_better else -1

  def loss(guesses: np.ndarray) -> float:
    parts = zip(scorers, np.split(guesses, ends), strict=True)
    return sign * float(np.mean([scorer(part) for scorer, part in parts]))

  weights, value = choose(predictions, loss)
  is_better = len(weights) > 1 and value < min(map(loss, predictions.values()))
  return (weights, sign * value) if is_better else None


def _refit(code: str, whole: SelfScoredFold, folder: SearchWorkdir, limits: ScriptLimits) -> bool:
  ran = limits.run(code, whole.inputs, SUBMISSION)
  with contextlib.suppress(InvalidTable):
    if ran.product and not ran.fault:
      write_bytes(folder.submission, whole.final(ran.product))
      write_bytes(folder.solution, code.encode(errors="replace"))
      return True
  return False
