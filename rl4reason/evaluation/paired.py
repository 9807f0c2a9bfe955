"""Compares two methods on the same problems, allowing for chance in both seeds and problems.

The variance of the difference has a part from the seeds and a part from the problems, which a
two-way analysis of variance separates. The seeds' part rests on very few values, so each part gets
the t quantile of its own degrees of freedom, weighted by its size (Cochran and Cox, 1950).
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from scipy import optimize, special

LEVEL = 0.05  # Intervals cover 1 - LEVEL.
_SMALLEST_P = 1e-12
_ROUNDING = 1e-20  # A variance below this is zero but for rounding.

_Part = tuple[float, float]  # A share of the difference's variance, and its degrees of freedom.


@dataclasses.dataclass(frozen=True)
class Difference:
  """A method's mean score minus a baseline's. What cannot be estimated is None."""

  difference: float
  low: float | None
  high: float | None
  p_value: float | None  # Two-sided, against no true difference.


def paired_difference(
  ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray], *, pairs_seeds: bool = False
) -> Difference:
  """Returns the difference of two methods' mean scores, with each benchmark counting equally.

  A method with a single seed is taken as fixed. With one problem, only the seeds vary.

  Args:
    ours: for each benchmark, the scores [seeds, problems].
    theirs: the baseline's scores on the same problems. It may have another number of seeds.
    pairs_seeds: whether the two have the same seeds, in the same order.
  """
  pairs = list(zip(ours, theirs, strict=True))
  by_problem = [a.mean(0) - b.mean(0) for a, b in pairs]
  difference = float(np.mean([x.mean() for x in by_problem]))
  sides = [[a - b for a, b in pairs]] if pairs_seeds else [ours, theirs]
  sides = [side for side in sides if len(side[0]) > 1]
  parts = [_pooled(list(map(_seed_part, sides)))] if sides else []
  if freedom := sum(len(x) - 1 for x in by_problem):
    variance = sum(x.var(ddof=1) / len(x) for x in by_problem if len(x) > 1) / len(pairs) ** 2
    # The noise of single responses is in the seeds' part already.
    parts.append((max(0.0, variance - sum(map(_response_noise, sides))), freedom))
  if not parts:
    return Difference(difference, None, None, None)

  # However alike the differences are, flipping their signs bounds how unlikely they can be.
  units = sum(map(np.count_nonzero, by_problem)) if freedom else min(len(x[0]) for x in sides)
  floor = min(1.0, 2.0 ** (1 - int(units))) if freedom else 0.0
  if sum(variance for variance, _ in parts) < _ROUNDING:
    return Difference(difference, None, None, min(1.0, 2.0 ** (1 - units)) if difference else 1.0)
  margin = _margin(parts, LEVEL)
  p_value = max(floor, _p_value(abs(difference), parts))
  return Difference(difference, difference - margin, difference + margin, p_value)


def interval_over_seeds(values: Sequence[float]) -> tuple[float, float]:
  """Returns Student's interval for the mean of two or more seeds' values."""
  mean, variance = float(np.mean(values)), float(np.var(values, ddof=1)) / len(values)
  margin = _t_quantile(LEVEL, len(values) - 1) * math.sqrt(variance)
  return mean - margin, mean + margin


def _seed_part(scores: Sequence[np.ndarray]) -> _Part:
  by_seed = np.mean([x.mean(1) for x in scores], axis=0)
  return float(by_seed.var(ddof=1) / len(by_seed)), len(by_seed) - 1


def _pooled(parts: Sequence[_Part]) -> _Part:
  """Adds the seeds' parts of two methods, with Welch's degrees of freedom."""
  total = sum(variance for variance, _ in parts)
  if total < _ROUNDING:
    return total, parts[0][1]
  return total, total**2 / sum(variance**2 / freedom for variance, freedom in parts)


def _response_noise(scores: Sequence[np.ndarray]) -> float:
  """Returns the variance of the mean that is due to neither a seed nor a problem as a whole."""
  total = 0.0
  for x in scores:
    seeds, problems = x.shape
    if problems > 1:
      residuals = x - x.mean(0) - x.mean(1, keepdims=True) + x.mean()
      total += (residuals**2).sum() / ((seeds - 1) * (problems - 1)) / x.size
  return total / len(scores) ** 2


def _t_quantile(level: float, freedom: float) -> float:
  """Returns the size that Student's t exceeds, in either direction, with probability `level`."""
  return -float(special.stdtrit(freedom, level / 2))


def _margin(parts: Sequence[_Part], level: float) -> float:
  """Returns half the width of the interval that misses the truth with probability `level`."""
  weighted = sum(variance * _t_quantile(level, freedom) for variance, freedom in parts)
  return float(weighted / math.sqrt(sum(variance for variance, _ in parts)))


def _p_value(size: float, parts: Sequence[_Part]) -> float:
  """Returns the level at which the interval just reaches zero."""
  if size >= _margin(parts, _SMALLEST_P):
    return _SMALLEST_P
  if size <= _margin(parts, 1 - 1e-9):
    return 1.0
  found = optimize.brentq(lambda x: _margin(parts, math.exp(x)) - size, math.log(_SMALLEST_P), 0)
  return math.exp(found)
