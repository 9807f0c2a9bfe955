"""The results table: each method's mean over seeds, and its paired difference from a baseline."""

import dataclasses
import itertools
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rl4reason.evaluation.comparable import differences
from rl4reason.evaluation.estimators import interval_over_seeds, paired_difference, unseen_share
from rl4reason.evaluation.reporting.runs import Rows
from rl4reason.evaluation.reporting.scores import ONLY_MEAN, Column, Method, ProblemScores
from rl4reason.runtime.errors import UserError, abridge
from rl4reason.runtime.files import PathLike, absolute

AVERAGE = "average"  # The benchmark under which the unweighted mean of all the others is listed.
_COMPARISON = (
  *("baseline", "difference", "difference_low", "difference_high", "p_value"),
  *("paired_problems", "test_covers", "protocols_differ"),
)

_Seeds = dict[Any, ProblemScores]  # One benchmark's scores, by seed. All have the same problems.

_log = logging.getLogger(__name__)


def results_table(
  methods: Sequence[Method], baseline: PathLike | None = None, *, pair_unlike: bool = False
) -> Rows:
  """Returns a row for each method, benchmark and metric; see docs/guides/comparing.md.

  Args:
    methods: the scores.
    baseline: the name or a folder of the method that the others are compared with. None is the
      first.
    pair_unlike: whether to compare a method that was measured otherwise than the baseline.
  """
  base = _find(methods, baseline) if baseline else next(iter(methods), None)
  if base is None:
    return []
  columns = list(dict.fromkeys(column for method in methods for column in method.scores))
  cells = {method.name: _cells(method, columns) for method in methods}
  rows = []
  for method in sorted(methods, key=lambda method: method is not base):
    for (benchmark, metric), parts in cells[method.name].items():
      row: dict[str, Any] = {"method": method.name, "benchmark": benchmark, "metric": metric}
      row |= _over_seeds(parts, metric) | {"unfinished": method.is_unfinished}
      theirs = None if method is base else cells[base.name].get((benchmark, metric))
      comparison: dict[str, Any] = {}
      if theirs:
        own = [x for x in columns if x[1] == metric and benchmark in (AVERAGE, x[0])]
        pairs = ((method.protocols.get(x, {}), base.protocols.get(x, {})) for x in own)
        how = next(filter(None, itertools.starmap(differences, pairs)), None)
        comparison = {"baseline": base.name, "protocols_differ": how}
        comparison |= _compared(parts, theirs, metric) if pair_unlike or not how else {}
      rows.append(row | dict.fromkeys(_COMPARISON) | comparison)
  return rows


def is_rate(metric: str) -> bool:
  """Returns whether a metric is a share from 0 to 1, which is shown as a percentage."""
  return metric in ("accuracy", "win_rate") or metric.startswith("pass@")


def headline_columns(table: Rows) -> list[Column]:
  """Returns the table's benchmarks and metrics. Of pass@k, only k = 1 and the largest k stay."""
  columns = list(dict.fromkeys((row["benchmark"], row["metric"]) for row in table))
  benchmarks = sorted(dict.fromkeys(x for x, _ in columns), key=lambda name: name == AVERAGE)
  shown = []
  for benchmark in benchmarks:
    metrics = [metric for own, metric in columns if own == benchmark]
    ks = [int(metric.removeprefix("pass@")) for metric in metrics if metric.startswith("pass@")]
    others = [metric for metric in metrics if not metric.startswith("pass@")]
    ends = [f"pass@{k}" for k in sorted({1, max(ks)})] if ks else []
    shown += [(benchmark, metric) for metric in (*others, *ends)]
  return shown


def _find(methods: Sequence[Method], baseline: PathLike) -> Method:
  found = [method for method in methods if method.name == os.fspath(baseline)]
  if not found:
    folder = f"{absolute(baseline)}/"
    found = [x for x in methods if any(f"{path}/".startswith(folder) for path in x.workdirs)]
  if len(found) != 1:
    names = abridge([method.name for method in methods], 10)
    fault = "holds several methods" if found else "is none of the methods"
    raise UserError(f"The baseline '{baseline}' {fault}. Choose one of: {names}.")
  return found[0]


def _cells(method: Method, columns: Sequence[Column]) -> dict[Column, list[_Seeds]]:
  """Returns the benchmarks behind each of a method's cells: one, or for the average all of them."""
  cells = {x: [_merged(method, x)] for x in columns if x in method.scores}
  for metric in dict.fromkeys(metric for _, metric in columns):
    every = [column for column in columns if column[1] == metric]
    if len(every) < 2 or (AVERAGE, metric) in every or not all(x in cells for x in every):
      continue
    parts = [cells[column][0] for column in every]
    if seeds := [seed for seed in parts[0] if all(seed in part for part in parts)]:
      cells[AVERAGE, metric] = [{seed: part[seed] for seed in seeds} for part in parts]
  return cells


def _merged(method: Method, column: Column) -> _Seeds:
  """Averages the repeats of each seed, over the problems that all of a column's runs have."""
  by_seed = method.scores[column]
  runs = [scores for repeats in by_seed.values() for scores in repeats]
  shared = [problem for problem in runs[0] if all(problem in scores for scores in runs)]
  if not shared:
    return {seed: {ONLY_MEAN: float(np.mean(list(map(_mean, x))))} for seed, x in by_seed.items()}
  if len(shared) < max(map(len, runs)):
    _log.warning(
      "The runs of %s have only %d problems of %s in common, and the rest are left out.",
      *(method.name, len(shared), column[0]),
    )
  return {
    seed: {problem: sum(x[problem] for x in repeats) / len(repeats) for problem in shared}
    for seed, repeats in by_seed.items()
  }


def _mean(scores: ProblemScores) -> float:
  return sum(scores.values()) / len(scores)


def _problems(part: _Seeds) -> list[str]:
  return [problem for problem in next(iter(part.values())) if problem != ONLY_MEAN]


def _over_seeds(parts: Sequence[_Seeds], metric: str) -> dict[str, Any]:
  values = [float(np.mean([_mean(part[seed]) for part in parts])) for seed in parts[0]]
  spread: dict[str, Any] = dict.fromkeys(["std", "low", "high"])
  counts = {"seeds": len(values), "problems": sum(len(_problems(x)) for x in parts) or None}
  if len(values) > 1:
    low, high = interval_over_seeds(values)
    if is_rate(metric) and low == high:  # A finer test could still tell the seeds apart.
      unseen = unseen_share(counts["problems"] or len(values))
      low, high = (1 - unseen) * low, (1 - unseen) * low + unseen
    low, high = (max(low, 0.0), min(high, 1.0)) if is_rate(metric) else (low, high)
    spread = {"std": float(np.std(values, ddof=1)), "low": low, "high": high}
  return {"mean": float(np.mean(values))} | spread | counts | {"values": values}


def _compared(ours: Sequence[_Seeds], theirs: Sequence[_Seeds], metric: str) -> dict[str, Any]:
  """Compares on the problems that both have, or by the seeds' means if those are not stored."""
  shared = []
  for own, other in zip(ours, theirs, strict=True):
    has_problems = _problems(own) and _problems(other)
    shared.append(sorted({*_problems(own)} & {*_problems(other)}))
    if has_problems and not shared[-1]:
      return {"paired_problems": 0}  # Two benchmarks of one name, which cannot be compared.
  shared = shared if all(shared) else [[] for _ in shared]
  pairs_seeds = ours[0].keys() == theirs[0].keys()
  our_seeds = list(ours[0])
  their_seeds = our_seeds if pairs_seeds else list(theirs[0])
  found = paired_difference(
    [_matrix(part, our_seeds, x) for part, x in zip(ours, shared, strict=True)],
    [_matrix(part, their_seeds, x) for part, x in zip(theirs, shared, strict=True)],
    pairs_seeds=pairs_seeds,
  )
  if is_rate(metric) and found.low is not None and found.high is not None:
    found = dataclasses.replace(found, low=max(found.low, -1.0), high=min(found.high, 1.0))
  sides = (len(our_seeds) > 1) + (len(their_seeds) > 1)
  covers = [["", "one side's seeds", "seeds"][sides], "problems" if all(shared) else ""]
  return {
    "difference": found.difference,
    "difference_low": found.low,
    "difference_high": found.high,
    "p_value": found.p_value,
    "paired_problems": sum(map(len, shared)) or None,
    "test_covers": " and ".join(filter(None, covers)) or None,
  }


def _matrix(
  part: Mapping[Any, ProblemScores], seeds: Sequence[Any], problems: Sequence[str]
) -> np.ndarray:
  """Returns the scores [seeds, problems], or with no `problems` each seed's mean [seeds, 1]."""
  return np.array([[part[seed][x] for x in problems] or [_mean(part[seed])] for seed in seeds])
