"""A task in MLE-bench's layout: what its scripts see, and how their submissions are scored."""

import hashlib
import importlib.util
import itertools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from rl4reason.ml_master import metrics, submissions, tables
from rl4reason.ml_master.competition import find_competition
from rl4reason.ml_master.folds import Fold, LabelledTables, SelfScoredFold, held_out
from rl4reason.ml_master.grammar import Grammar, Pipelines
from rl4reason.ml_master.inputs import (
  SAMPLE,
  find_sample,
  find_table,
  inputs_for_validation,
  public_inputs,
  read_sample,
)
from rl4reason.ml_master.metrics import Metric, metric_named, metric_stated_in
from rl4reason.ml_master.submissions import Sample
from rl4reason.ml_master.tables import InvalidTable
from rl4reason.runtime.errors import UserError, abridge, suggest
from rl4reason.runtime.files import PathLike
from rl4reason.runtime.settings import digest
from rl4reason.workdirs.checksums import checksum

VALIDATION_ROWS = 1000  # With few rows to validate on, a search mostly finds luck.
_FEWEST, _LARGEST_TABLE = 25, 2**30

_log = logging.getLogger(__name__)


class Task(Protocol):
  """What a search needs of a task: its text, its folds, and a final report."""

  description: str
  preview: str
  lower_is_better: bool
  folds: Sequence[Fold]  # A script runs on each, and gets the mean of their scores.
  refit: SelfScoredFold | None  # For the best script, if the folds held rows out.
  grammar: Grammar | None
  data_digest: str
  mark: str  # Stands for `data_digest` in a config.json that has no `inputs`.

  def report(self, final: bytes) -> dict[str, Any]: ...


class FolderTask:
  """A task whose files lie in a folder, flat or under prepared/public."""

  def __init__(
    self,
    folder: Path,
    scratch: Path,
    metric: str | None = None,
    lower_is_better: bool | None = None,
    *,
    registry: PathLike | None = None,
    validation_rows: int = VALIDATION_ROWS,
  ) -> None:
    folder = folder.resolve()
    folder = folder.parents[1] if folder.match("prepared/public") else folder
    public = folder / "prepared/public" if (folder / "prepared/public").is_dir() else folder
    self._folder, self._competition = folder, find_competition(folder, registry)
    texts = (x / "description.md" for x in (public, folder, self._competition.folder))
    self.description = next((x.read_text(errors="replace") for x in texts if x.is_file()), "")

    sample_path = self._competition.sample or find_sample(public)
    self._sample = read_sample(sample_path, public)
    inputs = public_inputs(public, self.description, self._sample, scratch)
    inputs.setdefault(sample_path.name, sample_path)
    self._leaderboard, self.mark = self._competition.leaderboard(), _mark(inputs)
    self.data_digest = digest({name: _checksums(path) for name, path in inputs.items()})
    self.metric, self._grader = self._read_metric(metric), self._competition.grader()
    self.folds: Sequence[Fold] = [SelfScoredFold(inputs, self._sample)]
    self.refit: SelfScoredFold | None = None
    self.grammar: Grammar | None = None

    data = _labelled(inputs, self._sample)
    if data and self.metric and submissions.can_score(self.metric, data.truths):
      self._hold_out(inputs, sample_path.name, data, validation_rows, scratch)
    elif data and metric:
      raise UserError(
        f"The metric {metric} does not suit the targets {abridge(self._sample.targets)}. An AUC "
        "needs two classes, a log loss two or a column for each, and an error needs numbers."
      )
    else:
      _log.warning("The labels do not let us score this task, so scripts report their own scores.")
      self.description += "\n\nScore held-out training data, and print `Validation score: X` last."
    self.lower_is_better = self._direction(lower_is_better)
    self.preview = "\n".join(map(_preview, itertools.islice(self.folds[0].inputs.items(), 30)))

  def report(self, final: bytes) -> dict[str, Any]:
    """Returns the metric's name, and a submission's test score and medal if they can be had."""
    name = self.metric.name if self.metric else self._competition.grader_name
    found: dict[str, Any] = {"metric": name, "test_score": self._test_score(final)}
    found["validation_scored_by"] = "rl4reason" if self.refit else "the script"
    return found | (
      metrics.standing(found["test_score"], self._leaderboard) if self._leaderboard else {}
    )

  def _hold_out(
    self, inputs: dict[str, Path], sample_name: str, data: LabelledTables, rows: int, scratch: Path
  ) -> None:
    # The final fit gets its tables in the same form as the folds do: as plain CSV in UTF-8.
    sample, metric = self._sample, self.metric
    assert metric
    read = {"train.csv": data.train, "test.csv": data.test, sample_name: sample.table}
    shown = inputs_for_validation(inputs, data, sample)
    self.refit = SelfScoredFold(shown | tables.write_all(read, scratch / "whole"), sample)
    self.folds = held_out(self.refit, sample_name, data, metric, rows, scratch)
    self.grammar = Pipelines(tuple(sample.keys), sample.targets, metric, data.class_column)
    self.description += f"\n\nPredict every row of test.csv. The metric is {metric.name}."

  def _test_score(self, final: bytes) -> float | None:
    if self._grader and not self._has_own_metric:
      try:
        return self._grader(final)
      except Exception as error:  # MLE-bench counts any error of a grader as an invalid submission.
        _log.warning("The competition's grader refused the submission: %r", error)
        return None
    places = ("prepared/private/*.csv", "private/*.csv", "*answers*.csv")
    paths = [x for place in places for x in sorted(self._folder.glob(place))]
    columns, targets = list(self._sample.table), self._sample.targets
    for path in [self._competition.answers] if self._competition.answers else paths:
      answers = tables.tidy(tables.read(path, columns), self._sample.keys)
      if not (self.metric and answers.keys() >= set(columns)) or SAMPLE.fullmatch(path.name):
        continue
      truths = {name: answers[name] for name in targets}
      if submissions.can_score(self.metric, truths):
        try:
          ordered = Sample({name: answers[name] for name in columns}, targets)
          return submissions.score(
            self.metric, truths, ordered.conform(tables.parse(final, columns))
          )
        except InvalidTable as error:
          _log.warning("Against %s, the submission %s.", path, error)
    return None

  def _read_metric(self, name: str | None) -> Metric | None:
    """Returns the user's metric, or else the grader's, or else the one that the task states."""
    grader = self._competition.grader_name
    stated = metric_named(grader) if grader else metric_stated_in(self.description)
    if name and name not in metrics.METRICS:
      raise UserError(f"There is no metric '{name}'. {suggest(name, metrics.METRICS)}")
    metric = metrics.METRICS[name] if name else stated
    self._has_own_metric = bool(name) and metric is not stated
    if metric and not importlib.util.find_spec("sklearn"):
      raise UserError("Scoring a task needs scikit-learn: pip install 'rl4reason[search]'.")
    if metric and not name:
      _log.info("The metric is %s. --metric chooses another.", metric.name)
    return metric

  def _direction(self, lower_is_better: bool | None) -> bool:
    if self.metric and (self.refit or lower_is_better is None):
      return self.metric.lower_is_better
    if lower_is_better is not None:
      return lower_is_better
    if not self._leaderboard:
      raise UserError(
        f"{self._folder} does not plainly name a metric that we compute "
        f"({', '.join(metrics.METRICS)}). Give --metric, or MLE-bench's checkout as --registry, "
        "or --lower-is-better=true or false for scripts that report their own scores."
      )
    return self._leaderboard[0] < self._leaderboard[-1]


def _labelled(inputs: dict[str, Path], sample: Sample) -> LabelledTables | None:
  """Returns the training and test tables, if rows can move between them.

  They cannot if there is a folder, since it may hold a file for each row.
  """
  paths = [find_table(inputs, name) for name in ("train", "test")]
  if any(x.is_dir() for x in inputs.values()) or not all(
    x and x.stat().st_size < _LARGEST_TABLE for x in paths
  ):
    return None
  train, test = (
    tables.tidy(tables.read(x, sample.header_names), sample.keys) for x in filter(None, paths)
  )
  others = [name for name in train if name not in test]
  class_column = None
  if not train.keys() >= set(sample.targets):
    classes = set(map(tables.plain, sample.targets))
    names = (x for x in others if classes >= set(map(tables.plain, train[x])) - {""} != set())
    if not (class_column := next(names, None)):
      return None
  fits = sample.keys and test.keys() >= set(sample.keys)
  if not fits or not train.keys() >= test.keys() - set(sample.keys):
    return None

  labels = [class_column] if class_column else sample.targets
  train = tables.rows_of(train, np.all([tables.is_known(train[name]) for name in labels], 0))
  if not tables.length(train):
    raise UserError(f"No row of {paths[0]} has a value for {abridge(labels)}, the target.")
  if class_column:
    truths = submissions.one_hot(train[class_column], sample.targets)
    names_of = {tables.plain(name): name for name in sample.targets}
    train[class_column] = np.array([names_of[tables.plain(x)] for x in train[class_column]], object)
  else:
    truths = {name: train[name] for name in sample.targets}
  return (
    LabelledTables(train, test, truths, class_column) if tables.length(train) >= _FEWEST else None
  )


def _checksums(path: Path) -> Any:
  """Reads a file whole. A folder may hold terabytes, so its files count by name and size."""
  if path.is_file():
    return checksum(path)
  return {str(x.relative_to(path)): x.stat().st_size for x in path.rglob("*") if x.is_file()}


def _mark(inputs: dict[str, Path]) -> str:
  mark = hashlib.sha256()
  for name, path in inputs.items():
    if path.is_file():
      with path.open("rb") as file:
        mark.update(f"{name} {path.stat().st_size}".encode(errors="replace") + file.read(2**24))
  return mark.hexdigest()[:16]


def _preview(entry: tuple[str, Path]) -> str:
  name, path = entry
  if path.is_dir():
    return f"{name}/: {', '.join(x.name for x in itertools.islice(path.iterdir(), 3))}, ..."
  if path.suffix != ".csv":
    return name
  with path.open(errors="replace") as file:
    return "\n".join([f"{name}:", *(line[:300] for line in file.read(2**16).splitlines()[:4])])
