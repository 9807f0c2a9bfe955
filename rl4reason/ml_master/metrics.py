"""The metrics that we score predictions by, and a leaderboard's medals."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class Metric:
  """A metric of scikit-learn's, with what a search needs to know about it."""

  name: str
  wants: Literal["label", "number", "chance"]  # What is predicted; a chance is a probability.
  lower_is_better: bool
  function: str  # Its name in `sklearn.metrics`.
  options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

  def score(self, truth: np.ndarray, predictions: np.ndarray, **options: Any) -> float:
    """Returns the metric's value. Raises `ValueError` for predictions outside its domain."""
    import sklearn.metrics  # It is in the `search` extra.

    function = getattr(sklearn.metrics, self.function)
    return float(function(truth, predictions, **self.options, **options))


METRICS = {
  metric.name: metric
  for metric in (
    Metric("auc", "chance", False, "roc_auc_score"),
    Metric("log_loss", "chance", True, "log_loss"),
    Metric("rmsle", "number", True, "root_mean_squared_log_error"),
    Metric("rmse", "number", True, "root_mean_squared_error"),
    Metric("mae", "number", True, "mean_absolute_error"),
    Metric("f1", "label", False, "f1_score", {"average": "macro"}),
    Metric("accuracy", "label", False, "accuracy_score"),
  )
}


def medal_ranks(teams: int) -> tuple[int, ...]:
  """Returns the last places that win gold, silver and bronze, by Kaggle's rules."""
  if teams < 250:
    ranks = teams // 10 if teams < 100 else 10, teams // 5, 2 * teams // 5
  else:
    ranks = 10 + teams // 500, max(50, teams // 20), max(100, teams // 10)
  return tuple(max(1, rank) for rank in ranks)


def standing(score: float | None, leaderboard: Sequence[float]) -> dict[str, Any]:
  """Returns the medals' thresholds, and any medal that a score reaches.

  `leaderboard` has the best score first. To equal a threshold wins its medal.
  """
  places = zip(("gold", "silver", "bronze"), medal_ranks(len(leaderboard)), strict=True)
  thresholds = {name: leaderboard[rank - 1] for name, rank in places}
  if score is None:
    return {"thresholds": thresholds}
  sign, score = -1 if leaderboard[0] < leaderboard[-1] else 1, round(score, 5)
  return {
    "thresholds": thresholds,
    "medal": next((name for name, x in thresholds.items() if sign * score >= sign * x), None),
    "above_median": bool(sign * score > sign * np.median(leaderboard)),
  }
