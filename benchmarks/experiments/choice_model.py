"""Fits a softmax that picks an option, and selects its features by cross-validation."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

_RIDGE = 2.0
_FOLDS = 5


class Choice(NamedTuple):
  """The features of some options, and which of those options count as right."""

  options: Sequence[Mapping[str, float]]
  is_right: Sequence[bool]
  group: int  # Choices of one group are always in the same fold.


class _Arrays(NamedTuple):
  features: np.ndarray  # [choices, options, features]
  exists: np.ndarray  # [choices, options]
  is_right: np.ndarray

  @classmethod
  def of(cls, choices: Sequence[Choice], names: Sequence[str]) -> "_Arrays":
    shape = len(choices), max(len(x.options) for x in choices)
    arrays = cls(np.zeros((*shape, len(names))), np.zeros(shape), np.zeros(shape))
    for index, (options, is_right, _) in enumerate(choices):
      at = index, slice(len(options))
      arrays.features[at] = [[x.get(name, 0) for name in names] for x in options]
      arrays.exists[at], arrays.is_right[at] = 1, is_right
    return arrays

  def part(self, rows: np.ndarray, columns: np.ndarray) -> "_Arrays":
    return _Arrays(self.features[rows][..., columns], self.exists[rows], self.is_right[rows])

  def loss(self, weights: np.ndarray, ridge: float = 0.0) -> tuple[float, np.ndarray]:
    """Returns the penalised negative log-likelihood, and its gradient."""
    odds = np.exp(self.features @ weights) * self.exists
    chances = odds / odds.sum(1, keepdims=True)
    right = (chances * self.is_right).sum(1, keepdims=True)
    gradient = np.tensordot(chances * (1 - self.is_right / right), self.features)
    return ridge / 2 * weights @ weights - np.log(right).sum(), gradient + ridge * weights

  def fit(self) -> np.ndarray:
    return minimize(self.loss, np.zeros(self.features.shape[-1]), (_RIDGE,), jac=True).x


def fit(choices: Sequence[Choice], names: Sequence[str]) -> dict[str, float]:
  """Returns the weight of each named feature, to one decimal place."""
  return dict(zip(names, _Arrays.of(choices, names).fit().round(1).tolist(), strict=True))


def useful(choices: Sequence[Choice], names: Sequence[str]) -> list[str]:
  """Drops, in turn, each feature without which the cross-validated likelihood is no lower."""
  arrays, folds = _Arrays.of(choices, names), np.array([x.group % _FOLDS for x in choices])

  def held_out_loss(kept: np.ndarray) -> float:
    return sum(
      arrays.part(folds == n, kept).loss(arrays.part(folds != n, kept).fit())[0]
      for n in range(_FOLDS)
    )

  kept = np.ones(len(names), bool)
  best = held_out_loss(kept)
  for index in reversed(range(1, len(names))):  # The first feature always stays.
    fewer = kept & (np.arange(len(names)) != index)
    if (loss := held_out_loss(fewer)) <= best:
      kept, best = fewer, loss
  return [name for name, stays in zip(names, kept, strict=True) if stays]
