"""Checks a submission against its task's sample, and scores it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl4reason.ml_master import tables
from rl4reason.ml_master.metrics import Metric
from rl4reason.ml_master.tables import InvalidTable, Table
from rl4reason.runtime.errors import abridge


@dataclasses.dataclass(frozen=True)
class Sample:
  """A sample submission, with the roles of its columns."""

  table: Table
  targets: tuple[str, ...]  # The columns that are predicted. The others name the row.

  @classmethod
  def of(cls, table: Table, test_columns: Sequence[str] = ()) -> "Sample":
    """Takes as targets the columns that the test data lacks, or else all but the ids."""
    targets = [name for name in table if name not in test_columns]
    if len(targets) in (0, len(table)):
      key = next((name for name, x in table.items() if len(set(x)) == len(x)), next(iter(table)))
      targets = [name for name in table if name != key] or [key]
    return cls(table, tuple(targets))

  @property
  def keys(self) -> list[str]:
    """The columns that say which row a prediction is for."""
    return [name for name in self.table if name not in self.targets]

  @property
  def header_names(self) -> list[str]:
    """Names by which to find the header of a task's table. Those of classes are in its rows too."""
    return self.keys + list(self.targets if len(self.targets) == 1 else ())

  def conform(self, submission: Table) -> Table:
    """Returns `submission` in the sample's order. Raises `InvalidTable` if it has another shape."""
    if set(submission) != set(self.table):
      raise InvalidTable(f"has the columns {abridge(submission):.300}, not {abridge(self.table)}")
    if (rows := tables.length(submission)) != tables.length(self.table):
      raise InvalidTable(f"has {rows} rows, not {tables.length(self.table)}")
    for name in self.targets:
      if tables.numbers(self.table[name]) is not None and tables.numbers(submission[name]) is None:
        raise InvalidTable(f"has a value in {name} that is no finite number")
      if "" in submission[name] and "" not in self.table[name]:
        raise InvalidTable(f"has an empty value in {name}")
    order = self._order(submission)
    return self.table | {name: submission[name][order] for name in self.targets}

  def _order(self, submission: Table) -> Sequence[int]:
    """Returns the place of each sample row. Rows without distinct ids must keep their order."""
    for key in self.keys:
      wanted = list(map(tables.plain, self.table[key]))
      if len(set(wanted)) == len(wanted):
        places = {tables.plain(x): n for n, x in enumerate(submission[key])}
        if missing := [x for x in wanted if x not in places]:
          raise InvalidTable(f"lacks the ids {abridge(missing):.300}")
        return [places[x] for x in wanted]
    return list(range(tables.length(submission)))


def score(metric: Metric, truths: Table, predictions: Table) -> float:
  """Scores predictions against the right answers.

  Args:
    metric: the metric to compute.
    truths: the right answers, with a column for each target.
    predictions: a table with those columns, and the same rows in the same order.

  Returns:
    The multi-class log loss if `is_multi_class`, and otherwise the mean of the columns' scores.
  """
  return Scorer(metric, truths)(as_matrix(metric, predictions, list(truths)))


def as_matrix(metric: Metric, predictions: Table, targets: Sequence[str]) -> np.ndarray:
  """Returns predictions as [rows, targets]: labels as text, and anything else as numbers."""
  columns: list[Any] = []
  for name in targets:
    if metric.wants == "label":
      columns.append(list(map(tables.plain, predictions[name])))
    elif (values := tables.numbers(predictions[name])) is None:
      raise InvalidTable(f"has a value in {name} that is no finite number")
    else:
      columns.append(values)
  return np.column_stack(columns)


class Scorer:
  """Scores any number of prediction matrices against one set of right answers."""

  def __init__(self, metric: Metric, truths: Table) -> None:
    self._metric = metric
    wanted = [np.array(list(map(tables.plain, column))) for column in truths.values()]
    self._classes = None
    if is_multi_class(metric, wanted):
      self._classes = np.array(wanted, float).argmax(0)
    elif metric.wants == "chance":  # That of the last class in alphabetical order, such as yes.
      wanted = [(x == max(x)) & (set(x) != {"0"}) for x in wanted]
    elif metric.wants == "number":
      wanted = [x.astype(float) for x in wanted]
    self._wanted = wanted

  def __call__(self, predictions: np.ndarray) -> float:
    """Scores predictions [rows, targets]. Raises `InvalidTable` if the score is not finite."""
    try:
      with np.errstate(all="ignore"):
        value = self._score(predictions)
    except ValueError as error:
      raise InvalidTable(f"has no finite {self._metric.name} ({error!s:.200})") from None
    if not np.isfinite(value):
      raise InvalidTable(f"has no finite {self._metric.name}")
    return value

  def _score(self, predictions: np.ndarray) -> float:
    # A log loss is told its classes, since a fold may lack a rare one.
    if self._classes is not None:
      chances = predictions / predictions.sum(1, keepdims=True)  # Rescaled, as on Kaggle.
      return self._metric.score(self._classes, chances, labels=range(len(self._wanted)))
    options = {"labels": [False, True]} if self._metric.name == "log_loss" else {}
    pairs = zip(self._wanted, predictions.T, strict=True)
    return float(np.mean([self._metric.score(truth, guess, **options) for truth, guess in pairs]))


def is_multi_class(metric: Metric, columns: Sequence[np.ndarray]) -> bool:
  """Returns whether `metric` is a log loss and the true `columns` are one-hot, one for a class."""
  if metric.name != "log_loss" or len(columns) < 2:
    return False
  values: list[Any] = list(map(tables.numbers, columns))
  if any(x is None for x in values) or len(set(map(len, values))) > 1:
    return False
  return bool(np.isin(values, (0, 1)).all() and (np.sum(values, 0) == 1).all())


def can_score(metric: Metric, truths: Table) -> bool:
  """Returns whether the right answers are of the kind that a metric needs."""
  columns = list(truths.values())
  if metric.wants == "chance":
    return is_multi_class(metric, columns) or all(len(set(x)) == 2 for x in columns)
  return metric.wants == "label" or all(tables.numbers(x) is not None for x in columns)


def one_hot(labels: np.ndarray, classes: Sequence[str]) -> Table:
  """Returns a column of 0 and 1 for each class."""
  found = np.array(list(map(tables.plain, labels)))
  return {x: np.where(found == tables.plain(x), "1", "0").astype(object) for x in classes}
