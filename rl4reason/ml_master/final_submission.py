"""Writes a search's final submission: its best script or an ensemble, fitted on all rows."""

import contextlib
import dataclasses
import importlib.util
from collections.abc import Mapping
from typing import Any

import numpy as np

from rl4reason.ml_master import ensemble, tables
from rl4reason.ml_master.execution import SUBMISSION
from rl4reason.ml_master.folds import HeldOut, SelfScoredFold
from rl4reason.ml_master.submissions import Scorer
from rl4reason.ml_master.tables import InvalidTable
from rl4reason.ml_master.task import Task
from rl4reason.ml_master.tree import Tree
from rl4reason.ml_master.workdir import SearchWorkdir
from rl4reason.runtime.files import write_bytes
from rl4reason.sandbox.scripts import ScriptLimits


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
    code = ensemble.script(members, task.refit.sample.targets, are_labels=are_labels)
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

  weights, value = ensemble.choose(predictions, loss)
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
