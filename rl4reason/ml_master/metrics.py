"""The metrics that we score predictions by, and a leaderboard's medals.

A metric is never guessed. A name with any qualifier, such as "weighted log loss", is unknown.
"""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

_COLUMN_WISE = "(?:(?:mean )?column wise )?"
_NAMES = {
  "auc": f"{_COLUMN_WISE}(?:auc roc|roc auc|auroc|auc"
  "|area under (?:the )?(?:roc|receiver operating characteristic)(?: curve)?)",
  "log_loss": "(?:multi ?class |binary )?(?:log ?loss|logarithmic loss)",
  "rmsle": f"{_COLUMN_WISE}(?:rmsle|root mean squared? log(?:arithmic)? error)",
  "rmse": f"{_COLUMN_WISE}(?:rmse|root mean squared? error)",
  "mae": "mae|mean absolute error",
  "f1": "macro (?:averaged )?f1(?: score)?|f1 macro",
  "accuracy": "(?:multi ?class )?(?:classification |categori[sz]ation )?accuracy",
}
# The words that announce a metric, as in "are evaluated on the" or "Evaluation:".
_ANNOUNCEMENT = re.compile(
  r"\b(?:(?:evaluated|scored|judged|ranked) (?:based on|according to|on|using|by|with|via)"
  r"|(?:evaluation|scoring|metric)(?: for this \w+| used)?(?: is| will be| ?:)) (?:the |their )?"
)
_QUALIFIER = re.compile(
  r"\b(?:weight\w*|log|logarithms?|averag\w+|top|per|balanced|divided|normali[sz]ed|minus|plus)\b"
)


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


def metric_named(name: str) -> Metric | None:
  """Returns the metric that has exactly this name, such as "auc-roc", or None."""
  return next((METRICS[x] for x, rx in _NAMES.items() if re.fullmatch(rx, _plain(name))), None)


def metric_stated_in(description: str) -> Metric | None:
  """Returns the metric if every sentence that announces one names the same, with no qualifier."""
  found = set[Metric | None]()
  for sentence in re.split(r"(?<=[.!?])\s|\n\s*\n", re.sub(r"\]\([^()]*\)", "", description)):
    if announcement := _ANNOUNCEMENT.search(text := _plain(sentence)):
      found.add(_metric_at_start_of(text[announcement.end() :]))
  return found.pop() if len(found) == 1 else None


def _metric_at_start_of(text: str) -> Metric | None:
  for name, pattern in _NAMES.items():
    if match := re.match(rf"(?:{pattern})\b", text):
      return None if _QUALIFIER.search(text[match.end() :]) else METRICS[name]
  return None


def _plain(text: str) -> str:
  return " ".join(re.sub(r"[-_*`#\[\]]", " ", text.lower()).split())
