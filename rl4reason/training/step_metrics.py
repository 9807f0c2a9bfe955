"""The metrics that describe a step's groups."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rl4reason.training.guide import Outcome, Proposal

# These are left out of a step whose rewards do not tell right from wrong.
VERDICT_METRICS = ("accuracy", "all_right", "all_wrong")


def describe_samples(outcomes: Sequence[Outcome]) -> dict[str, float]:
  """Returns the mean reward, length and so on. An expert's whole rows do not count."""
  own = [(o, mask) for o in outcomes if (mask := _has_samples(o)).any()]
  rows = [row for o, mask in own for row, ours in zip(o.group.rollouts, mask, strict=True) if ours]
  if not rows:
    return {}
  tokens = sum(int(row.sampled.sum()) for row in rows)
  right = [o.scores.right[mask] for o, mask in own]
  metrics = {
    "reward": sum(o.scores.total[mask].sum() for o, mask in own) / len(rows),
    "accuracy": sum(x.sum() for x in right) / len(rows),
    "entropy": sum(row.entropy.sum(dtype=float) for row in rows) / tokens,
    "length": tokens / len(rows),
    "truncated": np.mean([row.finish == "length" for row in rows]),
    "all_right": np.mean([x.all() for x in right]),
    "all_wrong": np.mean([not x.any() for x in right]),
    "grader_timeouts": sum(o.scores.timeouts for o in outcomes),
    "grader_errors": sum(o.scores.errors for o in outcomes),
  }
  if not all(outcome.scores.has_verdicts for outcome, _ in own):
    metrics = {name: x for name, x in metrics.items() if name not in VERDICT_METRICS}
  for outcome, mask in own:
    for name, values in outcome.scores.named().items():
      metrics[name] = metrics.get(name, 0) + values[mask].sum() / len(rows)
  return {name: float(value) for name, value in metrics.items()}


class RunningMetrics:
  """Merges the results of `describe_samples` for rows that are sampled in several parts."""

  def __init__(self) -> None:
    self._sums: dict[str, float] = collections.defaultdict(float)
    self._totals: dict[str, float] = collections.defaultdict(float)

  def add(self, metrics: Mapping[str, float], rows: int) -> None:
    weights = {"rows": rows, "tokens": rows * metrics.get("length", 0), "sum": 1}
    for name, value in metrics.items():
      self._sums[name] += value * weights[_counted_by(name)]
    for name, weight in weights.items():
      self._totals[name] += weight

  def metrics(self) -> dict[str, float]:
    totals = self._totals | {"sum": 1}
    return {name: x / totals[_counted_by(name)] for name, x in self._sums.items()}


def describe_hints(proposals: Sequence[Proposal]) -> dict[str, float]:
  """Returns how much of their traces the proposals reveal."""
  metrics = {
    "revealed": _mean(np.divide(p.revealed(), len(p.trace.tokens)) for p in proposals if p.trace),
    "no_trace": sum(p.trace is None for p in proposals),
    "trace_tokens": sum(max(p.revealed()) for p in proposals),
  }
  return {name: value for name, value in metrics.items() if value is not None}


def describe_guided_rewards(
  chosen: Sequence[Outcome], tried: Sequence[Outcome]
) -> dict[str, float]:
  """Returns the mean rewards of unaided, hinted and expert rows, for the kinds that the step has.

  `tried` holds every round, so the unaided reward also counts groups that a hint then replaced.
  """
  if not any(_has_samples(outcome).any() for outcome in chosen):
    return {}
  metrics = {
    "reward_unaided": _mean(o.scores.total[~_is_hinted(o)] for o in tried),
    "reward_guided": _mean(o.scores.total[_is_hinted(o) & _has_samples(o)] for o in chosen),
    "reward_expert": _mean(o.scores.total[~_has_samples(o)] for o in chosen),
  }
  return {name: value for name, value in metrics.items() if value is not None}


def _counted_by(name: str) -> str:
  return "sum" if name.startswith("grader_") else "tokens" if name == "entropy" else "rows"


def _has_samples(outcome: Outcome) -> np.ndarray:
  return np.array([row.sampled.any() for row in outcome.group.rollouts])


def _is_hinted(outcome: Outcome) -> np.ndarray:
  return np.array(outcome.proposal.revealed()) > 0


def _mean(parts: Iterable[np.ndarray]) -> Any:
  values = np.concatenate([[], *parts])
  return float(values.mean()) if len(values) else None
