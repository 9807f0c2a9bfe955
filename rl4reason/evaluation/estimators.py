"""Metrics of one problem's n samples, and intervals for their means over problems."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

RIGHT, NO_ANSWER = 0, 1  # Votes. Each different wrong answer has a number above these.
FAILED = -1  # In place of a vote, if the grader failed.
DRAWS = 1000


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
