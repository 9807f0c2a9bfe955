"""Estimates metrics from samples, with intervals, and tests the difference of two methods.

The variance of a difference has a part from the seeds and a part from the problems, which a
two-way analysis of variance separates. The seeds' part rests on very few values, so each part gets
the t quantile of its own degrees of freedom, weighted by its size (Cochran and Cox, 1950).
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
from scipy import optimize, special

RIGHT, NO_ANSWER = 0, 1  # Votes. Each different wrong answer has a number above these.
FAILED = -1  # In place of a vote, if the grader failed.
DRAWS = 1000

LEVEL = 0.05  # Intervals cover 1 - LEVEL.
_SMALLEST_P = 1e-12
_ROUNDING = 1e-20  # A variance below this is zero but for rounding.

_Part = tuple[float, float]  # A share of the difference's variance, and its degrees of freedom.


def pass_at_k(n: int, c: int) -> np.ndarray:
  """Returns, for k = 1..n, the chance that k of n samples include one of the c right ones.

  That is 1 - C(n-c, k) / C(n, k), which is unbiased (Chen et al., arXiv:2107.03374).
  """
  drawn = np.arange(n)
  return 1 - np.cumprod(np.maximum(n - c - drawn, 0) / (n - drawn))


def majority_at_k(votes: np.ndarray, k: int) -> float:
  """Returns the chance that the commonest answer among k of the samples is right.

  Ties are split evenly, and a sample without an answer abstains. The mean is over all subsets,
  or over `DRAWS` random ones if there are more.
  """
  if k == 1 or not (votes > NO_ANSWER).any() or not (votes == RIGHT).any():
    return float(pass_at_k(len(votes), int((votes == RIGHT).sum()))[k - 1])
  chosen, kinds = votes[_subsets(len(votes), k)], int(votes.max()) + 1
  cells = chosen + kinds * np.arange(len(chosen))[:, None]
  counts = np.bincount(cells.ravel(), minlength=kinds * len(chosen)).reshape(-1, kinds)
  counts[:, NO_ANSWER] = 0
  leading = (counts == counts.max(1, keepdims=True)) & (counts > 0)
  return float(np.mean(leading[:, RIGHT] / np.maximum(leading.sum(1), 1)))


def answer_entropy(votes: np.ndarray) -> float:
  """Returns the entropy of the final answers, in nats. A missing answer counts as one more kind."""
  shares = np.unique(votes, return_counts=True)[1] / len(votes)
  return float((shares * np.log(1 / shares)).sum())


def bootstrap(metrics: np.ndarray, problems: Sequence[str], seed: int) -> np.ndarray:
  """Returns resampled means [DRAWS, F] of `metrics` [rows, F], resampling whole problems."""
  _, place, rows = np.unique(problems, return_inverse=True, return_counts=True)
  sums = np.zeros((len(rows), metrics.shape[1]))
  np.add.at(sums, place, metrics)
  rng, size = np.random.RandomState(seed), len(rows)
  weights = (np.bincount(rng.randint(size, size=size), minlength=size) for _ in range(DRAWS))
  return np.stack([weight @ sums / (weight @ rows) for weight in weights])


def unseen_share(problems: int) -> float:
  """Returns how large a share of all problems could differ from a sample that is all alike.

  It is the upper end of Clopper and Pearson's 95% interval for no event in so many trials.
  """
  return 1 - 0.025 ** (1 / problems)


@functools.lru_cache(maxsize=32)
def _subsets(n: int, k: int) -> np.ndarray:
  if math.comb(n, k) <= DRAWS:
    return np.array(list(itertools.combinations(range(n), k)))
  return np.random.RandomState(0).rand(DRAWS, n).argsort(1)[:, :k].copy()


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
