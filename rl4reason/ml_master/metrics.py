"""The metrics that we score predictions by, and a leaderboard's medals."""

import re
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np


class Metric(NamedTuple):
  name: str
  wants: Literal["label", "number", "chance"]  # A chance is that of the last of two classes.
  lower_is_better: bool
  mentioned_as: str
  score: Callable[[np.ndarray, np.ndarray], Any]  # Of a column of truths and one of predictions.


def _macro_f1(truth: np.ndarray, guess: np.ndarray) -> Any:
  masks = [(truth == label, guess == label) for label in np.union1d(truth, guess)]
  return np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in masks])


def auroc(is_positive: np.ndarray, scores: np.ndarray) -> Any:
  others, own = np.sort(scores[~is_positive]), scores[is_positive]
  return (
    (np.searchsorted(others, own) + np.searchsorted(others, own, "right")).mean() / 2 / len(others)
  )


def _log_loss(is_positive: np.ndarray, chances: np.ndarray) -> Any:
  return -np.log(np.clip(np.where(is_positive, chances, 1 - chances), 1e-15, 1)).mean()


def _rmse(truth: np.ndarray, guess: np.ndarray) -> Any:
  return np.sqrt(np.square(truth - guess).mean())


METRICS = {
  metric.name: metric
  for metric in (
    Metric("auc", "chance", False, "auc|auroc|area under the roc", auroc),
    Metric("log_loss", "chance", True, "log(arithmic)?.?loss", _log_loss),
    Metric(
      "rmsle",
      "number",
      True,
      "rmsle|root.mean.squared?.log",
      lambda a, b: _rmse(np.log1p(a), np.log1p(b)),
    ),
    Metric("rmse", "number", True, "rmse|root.mean.squared?.error", _rmse),
    Metric("mae", "number", True, "mae|mean.absolute.error", lambda a, b: np.abs(a - b).mean()),
    Metric("f1", "label", False, "macro.f1|f1.macro", _macro_f1),
    Metric("accuracy", "label", False, "accuracy", lambda a, b: (a == b).mean()),
  )
}


def mentioned_in(text: str) -> Metric | None:
  """The first that is named after the word "evaluat", or else the first at all."""
  for part in (text.lower().partition("evaluat")[2], text.lower()):
    found = {x: re.search(rf"\b(?:{x.mentioned_as})", part) for x in METRICS.values()}
    if places := {x: match.start() for x, match in found.items() if match}:
      return min(places, key=places.__getitem__)
  return None


def medal_ranks(teams: int) -> tuple[int, ...]:
  """The last places that win gold, silver and bronze, by Kaggle's rules."""
  if teams < 250:
    ranks = teams // 10 if teams < 100 else 10, teams // 5, 2 * teams // 5
  else:
    ranks = 10 + teams // 500, max(50, teams // 20), max(100, teams // 10)
  return tuple(max(1, rank) for rank in ranks)


def standing(score: float | None, leaderboard: Sequence[float]) -> dict[str, Any]:
  """`leaderboard` has the best score first. To equal a threshold wins its medal."""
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
