"""Notices a run whose training reward rises while its held-out score falls, and finds the term."""

import dataclasses
import itertools
import math
from typing import Any

import numpy as np

from rl4reason.evaluation.reporting.runs import Rows, Run

# A change must be this many standard errors, which chance gives one time in twenty.
_STANDARD_ERRORS = 1.645
_STORED_AS = {"reward": "rewards", "accuracy": "correct"}

Change = tuple[float, float]  # A value at the start and at the end.


@dataclasses.dataclass(frozen=True)
class Divergence:
  """What happened between the best held-out evaluation of a stage and its last."""

  steps: tuple[int, int]
  metric: str  # The held-out "reward" or "accuracy".
  held_out: Change
  reward: Change  # The training reward, over the first and the last quarter of the steps.
  terms: dict[str, Change]  # Its terms, with the one that rose most first.


def find_divergence(run: Run) -> Divergence | None:
  """Returns the steps over which the two went apart, in the first stage in which they did."""
  ends = [0, *sorted(step for step in run.boundaries() if _changes_the_reward(run, step)), math.inf]
  for first, last in itertools.pairwise(ends):
    evaluations = [row for row in run.evaluations if first <= row["step"] <= last]
    for metric in _STORED_AS:
      if found := _between(run, [x for x in evaluations if x.get(metric) is not None], metric):
        return found
  return None


def _changes_the_reward(run: Run, step: int) -> bool:
  """Returns whether rewards may not be comparable across a boundary. A new stage may change any."""
  if run.boundaries()[step] != "fork":
    return True
  return any("reward" in key for key in run.config["fork"]["changes"])


def _between(run: Run, evaluations: Rows, metric: str) -> Divergence | None:
  if not evaluations:
    return None
  peak, last = max(evaluations, key=lambda row: row[metric]), evaluations[-1]
  steps = [x for x in run.metrics if peak["step"] < x["step"] <= last["step"]]
  steps = [row for row in steps if row.get("reward") is not None]
  if len(steps) < 4 or not _has_fallen(run, peak, last, metric):
    return None
  quarter = max(2, len(steps) // 4)
  early, late = steps[:quarter], steps[-quarter:]

  def values(rows: Rows, name: str) -> np.ndarray:
    return np.array([row.get(name) or 0.0 for row in rows])

  def change(name: str) -> Change:
    return float(values(early, name).mean()), float(values(late, name).mean())

  error = math.sqrt(sum(values(rows, "reward").var(ddof=1) for rows in (early, late)) / quarter)
  if (reward := change("reward"))[1] - reward[0] <= _STANDARD_ERRORS * error:
    return None
  names = dict.fromkeys(name for row in steps for name in row if name.startswith("reward/"))
  terms = {name.removeprefix("reward/"): change(name) for name in names}
  terms = dict(sorted(terms.items(), key=lambda item: item[1][0] - item[1][1]))
  return Divergence(
    (peak["step"], last["step"]), metric, (peak[metric], last[metric]), reward, terms
  )


def _has_fallen(run: Run, peak: dict[str, Any], last: dict[str, Any], metric: str) -> bool:
  """Returns whether the score has halved, or has fallen by more than chance explains."""
  if peak[metric] > 0 and last[metric] <= peak[metric] / 2:
    return True
  before, after = (
    np.array([row["scores"][_STORED_AS[metric]][0] for row in run.held_out(x["step"])], float)
    for x in (peak, last)
  )
  if len(before) < 2 or len(before) != len(after):
    return False
  falls = before - after
  return bool(falls.mean() > _STANDARD_ERRORS * falls.std(ddof=1) / math.sqrt(len(falls)))
