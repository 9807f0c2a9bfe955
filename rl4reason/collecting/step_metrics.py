"""Describes a step's groups for its logs: their metrics, and the attempts at each problem."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rl4reason.collecting.guide import Outcome, Proposal
from rl4reason.learner.batch import TrainSequence
from rl4reason.rewards.scoring import Scores
from rl4reason.sampling.tools import ToolResult

# These are left out of a step whose rewards do not tell right from wrong.
VERDICT_METRICS = ("accuracy", "all_right", "all_wrong")
_SUMMED = (
  *("generated_tokens", "groups", "decode_steps", "trace_tokens", "no_trace"),
  *("seconds_sample", "seconds_reward", "seconds_waiting"),
)


@dataclasses.dataclass(frozen=True)
class Attempt:
  """One sampled response, without its text."""

  proposal: Proposal
  is_unaided: bool
  is_right: bool | None  # None if the reward does not tell right from wrong.


@dataclasses.dataclass(frozen=True)
class StepSamples:
  """What one training step sampled, as the logs need it."""

  drawn: Sequence[Outcome]  # The groups that the step's metrics describe.
  stored: Sequence[Outcome]  # These and any that a guide replaced.
  attempts: Sequence[Attempt]
  # The rows of each group that was trained on.
  trained: Mapping[Outcome, Sequence[TrainSequence | None]] = dataclasses.field(
    default_factory=dict
  )

  @classmethod
  def of_groups(cls, drawn: Sequence[Outcome], tried: Sequence[Outcome]) -> "StepSamples":
    """Describes the groups that were `drawn`, among all that a guide `tried`."""
    attempts = [
      Attempt(x.proposal, not revealed, bool(right) if x.scores.has_verdicts else None)
      for x in tried
      for row, revealed, right, counts in zip(
        x.group.rollouts, x.proposal.revealed(), x.scores.right, x.scores.counts, strict=True
      )
      if row.sampled.any() and counts
    ]
    return cls(drawn, tried, attempts)


def merge_collected(
  parts: Sequence[tuple[StepSamples, dict[str, float]]],
) -> tuple[StepSamples, dict[str, float]]:
  """Returns the samples and metrics of a step that collected any number of times."""
  if len(parts) == 1:
    return parts[0][0], dict(parts[0][1])
  drawn = [x for samples, _ in parts for x in samples.drawn]
  metrics: dict[str, float] = {"generated_tokens": 0}
  for name in dict.fromkeys(name for _, part in parts for name in part):
    values = [part[name] for _, part in parts if name in part]
    metrics[name] = sum(values) / len(values) if name not in _SUMMED else sum(values)
  tried = [x for samples, _ in parts for x in samples.stored]
  return StepSamples.of_groups(drawn, tried), metrics | describe_samples(drawn)


def describe_samples(outcomes: Sequence[Outcome]) -> dict[str, float]:
  """Returns the mean reward, length and so on. An expert's whole rows do not count."""
  own = [(o, mask) for o in outcomes if (mask := _has_samples(o)).any()]
  rows = [row for o, mask in own for row, ours in zip(o.group.rollouts, mask, strict=True) if ours]
  if not rows:
    return {}
  tokens = sum(np.count_nonzero(row.sampled) for row in rows)
  metrics: dict[str, Any] = {
    "entropy": np.concatenate([row.entropy for row in rows]).sum(dtype=float) / tokens,
    "length": tokens / len(rows),
    "truncated": np.mean([row.finish == "length" for row in rows]),
    "grader_timeouts": sum(o.scores.timeouts for o in outcomes),
    "grader_errors": sum(o.scores.errors for o in outcomes),
  }
  if calls := collections.Counter(x.outcome for x in tool_results(outcomes)):
    metrics |= {"tool_calls": calls.total(), "tool_errors": calls.total() - calls["ok"]}
    metrics["tool_failures"] = calls["failed"]
  if rows[0].ending.result is not None:
    metrics["agent_errors"] = sum(bool(row.ending.error) for row in rows)
    metrics["branches"] = np.mean([1 + len(row.breaks) for row in rows])
  metrics = _describe_rewards([(o.scores, mask & o.scores.counts) for o, mask in own]) | metrics
  return {name: float(value) for name, value in metrics.items()}


def tool_results(outcomes: Iterable[Outcome]) -> list[ToolResult]:
  """Returns the results of the calls that the policy made in these groups."""
  turns = (turn for x in outcomes for row in x.group.rollouts for turn in row.turns)
  return [x for turn in turns for x in turn.reply if isinstance(x, ToolResult)]


def _describe_rewards(groups: Sequence[tuple[Scores, np.ndarray]]) -> dict[str, Any]:
  """Returns the means over the responses that each group's mask selects."""
  if not (count := sum(np.count_nonzero(mask) for _, mask in groups)):
    return {"reward": 0.0}
  counted = np.concatenate([mask for _, mask in groups])
  metrics = {"reward": np.concatenate([scores.total for scores, _ in groups])[counted].mean()}
  if all(scores.has_verdicts for scores, _ in groups):
    right = [own for scores, mask in groups if (own := scores.right[mask].tolist())]
    metrics["accuracy"] = sum(map(sum, right)) / count
    metrics["all_right"] = np.mean(list(map(all, right)))
    metrics["all_wrong"] = np.mean([not any(x) for x in right])
  for scores, mask in groups:
    for name, values in scores.named().items():
      metrics[name] = metrics.get(name, 0) + values[mask].sum() / count
  return metrics


class RunningMetrics:
  """Merges the results of `describe_samples` for rows that are sampled in several parts."""

  def __init__(self) -> None:
    self._sums: dict[str, float] = collections.defaultdict(float)
    self._totals: dict[str, float] = collections.defaultdict(float)

  def add(self, metrics: Mapping[str, float], rows: int) -> None:
    weights = {"rows": rows, "tokens": rows * metrics.get("length", 0), "sum": 1}
    weights["graded"] = rows - metrics.get("grader_errors", 0)
    for name, value in metrics.items():
      self._sums[name] += value * weights[_counted_by(name)]
    for name, weight in weights.items():
      self._totals[name] += weight

  def metrics(self) -> dict[str, float]:
    totals = self._totals | {"sum": 1}
    return {name: x / (totals[_counted_by(name)] or 1) for name, x in self._sums.items()}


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
    "reward_unaided": _mean(o.scores.total[~_is_hinted(o) & o.scores.counts] for o in tried),
    "reward_guided": _mean(
      o.scores.total[_is_hinted(o) & _has_samples(o) & o.scores.counts] for o in chosen
    ),
    "reward_expert": _mean(o.scores.total[~_has_samples(o)] for o in chosen),
  }
  return {name: value for name, value in metrics.items() if value is not None}


def _counted_by(name: str) -> str:
  is_count = name.startswith(("grader_", "tool_", "agent_"))
  kinds = {"entropy": "tokens", "length": "rows", "truncated": "rows", "branches": "rows"}
  return "sum" if is_count else kinds.get(name, "graded")


def _has_samples(outcome: Outcome) -> np.ndarray:
  return np.array([row.sampled.any() for row in outcome.group.rollouts])


def _is_hinted(outcome: Outcome) -> np.ndarray:
  return np.array(outcome.proposal.revealed()) > 0


def _mean(parts: Iterable[np.ndarray]) -> Any:
  values = np.concatenate([[], *parts])
  return float(values.mean()) if len(values) else None
