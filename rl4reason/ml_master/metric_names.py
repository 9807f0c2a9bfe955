"""Reads which metric a task uses, from a grader's name or from a plain statement.

A metric is never guessed. A name with any qualifier, such as "weighted log loss", is unknown.
"""

import re

from rl4reason.ml_master.metrics import METRICS, Metric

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
