"""A task in MLE-bench's layout: what its scripts see, and how their submissions are scored."""

import hashlib
import importlib.util
import itertools
import logging
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from rl4reason.data.files import read_rows
from rl4reason.data.values import as_text
from rl4reason.ml_master import metrics, tables
from rl4reason.ml_master.folds import Fold, Whole, fifths, held_out
from rl4reason.ml_master.inputs import SAMPLE, inputs_for_validation, public_inputs
from rl4reason.ml_master.pipelines import Pipelines
from rl4reason.ml_master.proposer import Grammar
from rl4reason.ml_master.tables import Invalid, Table
from rl4reason.runtime.checksums import checksum
from rl4reason.runtime.errors import UserError, suggest
from rl4reason.runtime.settings import digest

_SAMPLE = "sample_submission.csv"
_FEWEST_ROWS, _MOST_CLASSES, _LARGEST_TABLE = 25, 20, 2**30

_log = logging.getLogger(__name__)


class Task(Protocol):
  description: str
  preview: str
  lower_is_better: bool
  folds: list[Fold]  # A script runs on each, and gets the mean of their scores.
  refit: Whole | None  # For the best script, if the folds held rows out.
  grammar: Grammar | None
  data_digest: str
  mark: str  # Stands for `data_digest` in a config.json that has no `inputs`.

  def report(self, final: bytes) -> dict[str, Any]: ...


class FolderTask:
  def __init__(self, folder: Path, scratch: Path, metric: str | None, lower: bool | None) -> None:
    public = folder / "prepared/public" if (folder / "prepared/public").is_dir() else folder
    found = (x for x in (public / "description.md", folder / "description.md") if x.is_file())
    self.description = next((x.read_text(errors="replace") for x in found), "")
    self._folder, inputs = folder, public_inputs(public, self.description, scratch)
    samples = list(filter(SAMPLE.fullmatch, inputs))
    if not samples:
      raise UserError(f"{public} has no {_SAMPLE}. For a single table, give it and --target.")
    self._sample = tables.read(inputs[samples[0]])
    self._leaderboard, self.mark = _leaderboard(folder / "leaderboard.csv"), _mark(inputs)
    self.data_digest = digest({name: _checksums(path) for name, path in inputs.items()})
    self.folds: list[Fold] = [whole := Whole(inputs, self._sample)]
    self.refit: Whole | None = None
    self.grammar: Grammar | None = None

    labelled = _labelled(inputs, self._sample)
    self._metric = self._chosen(metric, labelled[0] if labelled else None)
    if self._metric and not importlib.util.find_spec("sklearn"):
      raise UserError("Scoring a task needs scikit-learn: pip install 'rl4reason[search]'.")
    if labelled and self._metric and _suits(self._metric, labelled[0], self._sample):
      # Scripts are tried on folds in UTF-8, so the final fit must get its tables in UTF-8 too.
      read = {"train.csv": labelled[0], "test.csv": labelled[1], samples[0]: self._sample}
      shown = inputs_for_validation(inputs, labelled[0], self._sample)
      whole = Whole(shown | tables.write_all(read, scratch / "whole"), self._sample)
      self.folds, self.refit = held_out(whole, samples[0], *labelled, self._metric, scratch), whole
      self.grammar = Pipelines(next(iter(self._sample)), tuple(self._sample)[1:], self._metric)
      self.description += f"\n\nPredict every row of test.csv. The metric is {self._metric.name}."
    else:
      _log.warning("The labels do not let us score this task, so scripts report their own scores.")
      self.description += "\n\nScore held-out training data, and print `Validation score: X` last."
    self.lower_is_better = self._direction(lower)
    self.preview = "\n".join(map(_glimpse, itertools.islice(self.folds[0].inputs.items(), 30)))

  def report(self, final: bytes) -> dict[str, Any]:
    found: dict[str, Any] = {"metric": self._metric and self._metric.name}
    found["validation_scored_by"] = "rl4reason" if self.refit else "the script"
    found["test_score"] = self._test_score(tables.parse(final))
    return found | (
      metrics.standing(found["test_score"], self._leaderboard) if self._leaderboard else {}
    )

  def _test_score(self, submission: Table) -> float | None:
    places = ("prepared/private/*.csv", "private/*.csv", "*answers*.csv")
    for path in (x for place in places for x in sorted(self._folder.glob(place))):
      answers = tables.read(path)
      if (
        self._metric
        and answers.keys() >= submission.keys()
        and _suits(self._metric, answers, submission)
      ):
        truths = {name: answers[name] for name in submission}
        try:
          return tables.score(self._metric, truths, tables.conformed(submission, truths))
        except Invalid as error:
          _log.warning("Against %s, the submission %s.", path, error)
    return None

  def _chosen(self, name: str | None, train: Table | None) -> metrics.Metric | None:
    if name:
      if name not in metrics.METRICS:
        raise UserError(f"There is no metric '{name}'. {suggest(name, metrics.METRICS)}")
      return metrics.METRICS[name]
    definition = self._folder / "config.yaml"
    grader = (
      definition.read_text(errors="replace").partition("grader:")[2] if definition.is_file() else ""
    )
    metric = metrics.mentioned_in(grader) if grader else metrics.mentioned_in(self.description)
    if not (metric or grader) and train:
      metric = metrics.METRICS[usual_metric(train[list(self._sample)[-1]])]
    if metric:
      _log.info("The metric is %s. --metric chooses another.", metric.name)
    return metric

  def _direction(self, lower: bool | None) -> bool:
    if self._metric and (self.refit or lower is None):
      return self._metric.lower_is_better
    if lower is None and not self._leaderboard:
      raise UserError(
        "The task's metric is unknown. Give --metric, or --lower-is-better=true or false."
      )
    return self._leaderboard[0] < self._leaderboard[-1] if lower is None else lower


def usual_metric(column: np.ndarray) -> str:
  known = column[~np.isin(column, tables.MISSING)]
  values = tables.numbers(known)
  is_amount = values is not None and (len(set(values)) > _MOST_CLASSES or (values % 1).any())
  return "rmse" if is_amount else "accuracy"


def write_task(source: Path, target: str, folder: Path) -> None:
  """Makes a task of one table. A fifth of its labelled rows become a hidden test set."""
  rows = [row for _, row in read_rows(source, columns=[target])]
  names = list(dict.fromkeys(name for row in rows for name in row))
  if target not in names:
    raise UserError(f"{source} has no column '{target}'. {suggest(target, names)}")
  key = next(x for x in ("row", "row_", "row__") if x not in names)
  table = {key: np.arange(1, len(rows) + 1).astype(str).astype(object)}
  table |= {name: np.array([as_text(row.get(name)) for row in rows], object) for name in names}
  known = np.flatnonzero(~np.isin(table[target], tables.MISSING))
  if len(known) < 2 * _FEWEST_ROWS:
    raise UserError(f"{source} has only {len(known)} rows with a {target}; a search needs 50.")
  test = tables.rows_of(table, held := fifths(table[target], known)[2])
  train = tables.rows_of(table, np.setdiff1d(known, held))
  (folder / "private").mkdir(parents=True)
  for name, part in {
    "train.csv": train,
    "test.csv": {name: x for name, x in test.items() if name != target},
    _SAMPLE: {key: test[key], target: np.resize(train[target][:1], len(held))},
    "private/answers.csv": {key: test[key], target: test[target]},
  }.items():
    (folder / name).write_bytes(tables.written(part))
  (folder / "description.md").write_text("Predict the sample submission's last column.")


def _labelled(inputs: dict[str, Path], sample: Table) -> tuple[Table, Table] | None:
  """train.csv and test.csv, if rows can move between them. A folder may hold rows' files."""
  paths = [inputs.get(name) for name in ("train.csv", "test.csv")]
  if any(x.is_dir() for x in inputs.values()) or not all(
    x and x.stat().st_size < _LARGEST_TABLE for x in paths
  ):
    return None
  (train, test), (key, *targets) = map(tables.read, filter(None, paths)), sample
  fits = targets and key in test and train.keys() >= {*targets, *test} - {key}
  return (train, test) if fits and len(train[targets[0]]) >= _FEWEST_ROWS else None


def _suits(metric: metrics.Metric, truths: Table, sample: Table) -> bool:
  columns = [x[~np.isin(x, tables.MISSING)] for x in map(truths.__getitem__, list(sample)[1:])]
  if metric.wants == "chance":
    return tables.is_multi_class(metric, columns) or all(len(set(x)) == 2 for x in columns)
  return metric.wants == "label" or all(tables.numbers(x) is not None for x in columns)


def _leaderboard(path: Path) -> list[float]:
  if not path.is_file():
    return []
  scores = tables.numbers(tables.read(path).get("score", np.array(["?"])))
  if scores is None:
    raise UserError(
      f"{path} needs a column `score` of numbers. If it is a Git LFS pointer, pull it."
    )
  return scores.tolist()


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


def _glimpse(entry: tuple[str, Path]) -> str:
  name, path = entry
  if path.is_dir():
    return f"{name}/: {', '.join(x.name for x in itertools.islice(path.iterdir(), 3))}, ..."
  if path.suffix != ".csv":
    return name
  with path.open(errors="replace") as file:
    return "\n".join([f"{name}:", *(line[:300] for line in file.read(2**16).splitlines()[:4])])
