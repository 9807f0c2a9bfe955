"""From graded problems to the metrics that `eval` prints. Every rate is a fraction."""

import collections
import dataclasses
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rl4reason.data.example import label_key
from rl4reason.evaluation import estimators
from rl4reason.evaluation.estimators import paired_difference
from rl4reason.evaluation.tally import Problem
from rl4reason.runtime.errors import UserError

_log = logging.getLogger(__name__)


def summarise(problems: Sequence[Problem], k: int | None = None) -> dict[str, Any]:
  """Metrics up to `k`. With several benchmarks, the top ones are their unweighted means."""
  if not all(problem.has_verdicts for problem in problems):
    return _rewards_alone(problems)
  counts = [len(problem.all_votes) for problem in problems]
  if k is not None and k > min(counts):
    raise UserError(f"pass@{k} needs {k} responses a problem, but one has only {min(counts)}.")
  if k is None and min(counts) < max(counts):
    _log.warning(
      "Problems have %d to %d responses; k stops at the fewest.", min(counts), max(counts)
    )
  k = k or min(counts)
  by_name = _grouped(problems, lambda problem: problem.benchmark)
  tables = {name: _Table(rows, k, seed) for seed, (name, rows) in enumerate(by_name.items())}
  summary = _mean(list(tables.values()))
  if len(tables) == 1:
    return summary | _breakdowns(problems, k)
  summary["benchmarks"] = {
    name: _mean([table]) | _breakdowns(table.problems, k) for name, table in tables.items()
  }
  domains = _grouped(list(tables.values()), lambda table: table.problems[0].out_of_domain)
  if len(domains) > 1:
    summary["means"] = {"in_domain": _mean(domains[False]), "out_of_domain": _mean(domains[True])}
  return summary


def gained_and_lost(ours: Sequence[Problem], theirs: Sequence[Problem]) -> dict[str, Any]:
  """Returns the paired difference in pass@k, and the problems that only one run ever solves."""
  if not all(problem.has_verdicts for problem in (*ours, *theirs)):
    raise UserError("Runs can be compared only if their reward tells right from wrong.")
  now, before = (_grouped(run, lambda problem: problem.key) for run in (ours, theirs))
  shared = [key for key in now if key in before]
  if not shared:
    raise UserError("The runs to compare have no question in common.")

  def solved(key: str) -> tuple[bool, ...]:
    # More samples would favour one run, so both count as many as the smaller has.
    votes = [np.concatenate([problem.votes for problem in run[key]]) for run in (now, before)]
    return tuple(estimators.RIGHT in x[: min(map(len, votes))] for x in votes)

  outcomes = _grouped(shared, solved)
  gained, lost = (outcomes.get(pair, []) for pair in ((True, False), (False, True)))
  return {
    "problems": len(shared),
    "gained": len(gained),
    "lost": len(lost),
    "both": len(outcomes.get((True, True), [])),
    "neither": len(outcomes.get((False, False), [])),
    **_paired_differences(now, before),
    "gained_questions": [now[key][0].label for key in gained],
    "lost_questions": [now[key][0].label for key in lost],
  }


def _paired_differences(
  now: Mapping[str, Sequence[Problem]], before: Mapping[str, Sequence[Problem]]
) -> dict[str, Any]:
  """Compares two runs on the problems that both have, which are given by their keys.

  The top-level `difference` is that of pass@1. As in `summarise`, benchmarks count equally.
  """
  pairs = [
    pair for key in now if key in before for pair in zip(now[key], before[key], strict=False)
  ]
  k = min(len(problem.all_votes) for pair in pairs for problem in pair)
  benchmarks = _grouped(pairs, lambda pair: pair[0].benchmark).values()
  ours, theirs = ([_pass_curves([x[i] for x in own], k) for own in benchmarks] for i in (0, 1))
  differences = {
    f"pass@{i}": dataclasses.asdict(
      paired_difference([x[None, :, i - 1] for x in ours], [x[None, :, i - 1] for x in theirs])
    )
    for i in shown_ks(k)
  }
  baselines = {
    f"pass@{i}": float(np.mean([x[:, i - 1].mean() for x in theirs])) for i in shown_ks(k)
  }
  return differences["pass@1"] | {"differences": differences, "baseline": baselines}


def pass_rates(metrics: Mapping[str, Any]) -> dict[str, float]:
  """Returns the entries named pass@K of a summary, or of a row of evaluations.jsonl."""
  return {name: x for name, x in metrics.items() if re.fullmatch(r"pass@\d+", name)}


def shown_ks(k: int) -> list[int]:
  """Returns the values up to `k` for which pass@k is reported: the powers of two, and `k`."""
  return sorted({k, *(2**power for power in range(k.bit_length()))})


def _pass_curves(problems: Sequence[Problem], k: int) -> np.ndarray:
  return np.stack([p.pass_curve()[:k] for p in problems])


class _Table:
  """One benchmark's metrics: a row a problem; pass@1..k, majority@k, any rule, and entropy."""

  def __init__(self, problems: Sequence[Problem], k: int, seed: int) -> None:
    others = [
      [estimators.majority_at_k(p.votes, min(i, len(p.votes))) for i in shown_ks(k)]
      + [*p.picked.values(), estimators.answer_entropy(p.votes)]
      for p in problems
    ]
    metrics = np.concatenate([_pass_curves(problems, k), others], axis=1)
    self.problems, self.k, self.mean = problems, k, metrics.mean(0)
    self.resampled = estimators.bootstrap(metrics, [p.key for p in problems], seed)


def _mean(tables: Sequence[_Table]) -> dict[str, Any]:
  k, problems = tables[0].k, [problem for table in tables for problem in table.problems]
  n = min(len(problem.all_votes) for problem in problems)
  mean = np.mean([table.mean for table in tables], axis=0).round(10)
  resampled = np.mean([table.resampled for table in tables], axis=0)
  bounds = np.percentile(resampled, [2.5, 97.5], axis=0).T
  # If all problems score alike, so does every resample. The entropy, which is last, is no rate.
  is_flat = (np.ptp(resampled, axis=0) < 1e-12) & (np.arange(len(mean)) < len(mean) - 1)
  unseen = float(np.mean([estimators.unseen_share(len(table.problems)) for table in tables]))
  bounds[is_flat] = (1 - unseen) * mean[is_flat, None] + [0, unseen]
  bounds = bounds.round(6)
  columns = {f"pass@{i}": i - 1 for i in shown_ks(k)} | {f"mean@{n}": 0}
  columns |= {f"majority@{i}": k + place for place, i in enumerate(shown_ks(k))}
  columns |= {f"{rule}@{n}": -2 for rule in problems[0].picked}
  columns["answer_entropy"] = -1
  events = sum((problem.events for problem in problems), collections.Counter[str]())
  responses = sum(len(problem.all_votes) for problem in problems)
  # What pass@1 would be if every response that was cut off had gone on to be right.
  unfinished = [
    np.mean([p.events["unfinished"] / len(p.votes) for p in x.problems]) for x in tables
  ]
  at_most = round(float(mean[0] + np.mean(unfinished)), 10)
  if is_scored := any(problem.rewards for problem in problems):  # It has no answers to vote with.
    columns = {name: x for name, x in columns.items() if name.startswith(("pass", "mean"))}
  return {
    **{name: float(mean[column]) for name, column in columns.items()},
    **(_mean_rewards([table.problems for table in tables]) if is_scored else {}),
    "problems": len(problems),
    "n": n,
    "no_answer": None if is_scored else events["no_answer"] / responses,
    "truncated": None if events["None"] else events["length"] / responses,
    **({"pass@1_at_most": at_most} if events["unfinished"] and not events["None"] else {}),
    "grader_timeouts": events["timeout"],
    "grader_errors": events["error"],
    "intervals": {name: bounds[column].tolist() for name, column in columns.items()},
    "curve": {
      "pass_at_k": mean[:k].tolist(),
      "low": bounds[:k, 0].tolist(),
      "high": bounds[:k, 1].tolist(),
    },
  }


def _rewards_alone(problems: Sequence[Problem]) -> dict[str, Any]:
  """Returns the metrics of a reward that does not tell right from wrong, and so has no pass@k."""
  by_name = _grouped(problems, lambda problem: problem.benchmark)
  summary: dict[str, Any] = _mean_rewards(list(by_name.values()))
  summary |= {"problems": len(problems), "n": min(len(problem.all_votes) for problem in problems)}
  for status in ("timeout", "error"):
    summary[f"grader_{status}s"] = sum(problem.events[status] for problem in problems)
  if len(by_name) > 1:
    summary["benchmarks"] = {name: _rewards_alone(own) for name, own in by_name.items()}
  return summary


def _mean_rewards(benchmarks: Sequence[Sequence[Problem]]) -> dict[str, float]:
  """Returns the mean over benchmarks of the mean reward, and of each of its terms."""
  rows = [[problem.rewards or {} for problem in own] for own in benchmarks]
  names = dict.fromkeys(name for own in rows for row in own for name in row)
  return {
    name: float(np.mean([np.mean([row.get(name, 0) for row in own]) for own in rows]))
    for name in names
  }


def _breakdowns(problems: Sequence[Problem], k: int) -> dict[str, Any]:
  def metrics(group: Sequence[Problem]) -> dict[str, Any]:
    curve = _pass_curves(group, k).mean(0).round(10)
    return {"problems": len(group), **{f"pass@{i}": float(curve[i - 1]) for i in shown_ks(k)}}

  groupings = {
    "by_level": _by_label(problems, lambda problem: problem.level),
    "by_subject": _by_label(problems, lambda problem: problem.subject),
  }
  return {
    name: {
      "unknown" if key is None else str(key): metrics(groups[key])
      for key in sorted(groups, key=str)
    }
    for name, groups in groupings.items()
    if list(groups) != [None]
  }


def _by_label(problems: Sequence[Problem], label: Callable[[Problem], Any]) -> dict[Any, list[Any]]:
  """Groups problems by a label, whatever its case or Unicode form, under its first spelling."""
  groups = _grouped(problems, lambda x: None if label(x) is None else label_key(label(x)))
  return {label(group[0]): group for group in groups.values()}


def _grouped(items: Sequence[Any], key: Callable[[Any], Any]) -> dict[Any, list[Any]]:
  groups = collections.defaultdict(list)
  for item in items:
    groups[key(item)].append(item)
  return dict(groups)
