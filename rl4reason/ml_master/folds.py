"""One run of a script: what it sees, and how its submission is scored."""

import dataclasses
import math
import re
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from rl4reason.ml_master import submissions, tables
from rl4reason.ml_master.metrics import Metric
from rl4reason.ml_master.submissions import Sample
from rl4reason.ml_master.tables import InvalidTable, Table

_PRINTED = re.compile(r"(?i)validation score:\s*([-+]?[\d.]+(?:e[-+]?\d+)?)")
_PARTS = 5


class ScoredSubmission(NamedTuple):
  """What one run of a script achieved."""

  score: float  # On validation data.
  submission: bytes  # As it would be handed in.
  predictions: np.ndarray | None = None  # [held-out rows, targets], if rows were held out.


class Fold(Protocol):
  """The files for one run of a script, and the way to score it."""

  @property
  def inputs(self) -> dict[str, Path]:
    """What the script finds under ./input."""
    ...

  def judge(self, submission: bytes, output: str) -> ScoredSubmission:
    """Scores what a script wrote and printed. Raises `InvalidTable` for a malformed submission."""
    ...


@dataclasses.dataclass(frozen=True)
class SelfScoredFold:
  """The task's own files. The script says how well it did."""

  inputs: dict[str, Path]
  sample: Sample

  def judge(self, submission: bytes, output: str) -> ScoredSubmission:
    """Returns the score that the script printed, with its submission."""
    final, printed = self.final(submission), tables.numbers(np.array(_PRINTED.findall(output)[-1:]))
    if printed is None or not len(printed):
      raise InvalidTable("came without a line `Validation score: X` in the output")
    return ScoredSubmission(float(printed[0]), final)

  def final(self, submission: bytes) -> bytes:
    """Returns a submission in the sample's order. Raises `InvalidTable` if it is malformed."""
    return tables.written(self.sample.conform(tables.parse(submission, list(self.sample.table))))


@dataclasses.dataclass(frozen=True)
class HeldOut:
  """Some training rows stand at the end of test.csv, and we keep their labels."""

  inputs: dict[str, Path]
  sample: Sample
  truths: Table
  metric: Metric

  def judge(self, submission: bytes, output: str) -> ScoredSubmission:
    """Returns the score on the held-out rows, with the submission for the others."""
    table = self.sample.conform(tables.parse(submission, list(self.sample.table)))
    count = tables.length(self.truths)
    held = tables.rows_of(table, slice(-count, None))
    predictions = submissions.as_matrix(self.metric, held, self.sample.targets)
    score = submissions.Scorer(self.metric, self.truths)(predictions)
    return ScoredSubmission(
      score, tables.written(tables.rows_of(table, slice(-count))), predictions
    )


class LabelledTables(NamedTuple):
  """A task's tables, when labelled rows can be moved from one to the other."""

  train: Table  # Only its rows with labels.
  test: Table
  truths: Table  # The training labels, in the columns of a submission.
  class_column: str | None  # The training column that names the class, if the targets are classes.


def held_out(
  whole: SelfScoredFold,
  sample_name: str,
  data: LabelledTables,
  metric: Metric,
  rows: int,
  scratch: Path,
) -> list[HeldOut]:
  """Returns folds that each hold out another fifth, as many as it takes to reach `rows` rows."""
  train, test, sample = data.train, data.test, whole.sample
  everything = np.arange(tables.length(train))
  parts, folds = stratified_fifths(train[data.class_column or sample.targets[0]], everything), []
  for number, part in enumerate(parts[: math.ceil(rows / len(parts[0]))]):
    held = tables.rows_of(train, part)
    for key in sample.keys:
      is_id = len(sample.keys) == 1 and len(set(test[key])) == len(test[key])
      if key not in train or (is_id and set(held[key]) & set(test[key])):
        held[key] = _new_ids(test[key], len(part))
    held |= {name: np.resize(sample.table[name][:1], len(part)) for name in sample.targets}
    files = {
      "train.csv": tables.rows_of(train, np.delete(everything, part)),
      "test.csv": {name: np.concatenate([x, held[name]]) for name, x in test.items()},
      sample_name: {name: np.concatenate([x, held[name]]) for name, x in sample.table.items()},
    }
    inputs = whole.inputs | tables.write_all(files, scratch / str(number))
    longer = Sample(files[sample_name], sample.targets)
    folds.append(HeldOut(inputs, longer, tables.rows_of(data.truths, part), metric))
  return folds


def stratified_fifths(labels: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
  """Splits `rows` into five parts, each with a fifth of every label."""
  shuffled = np.random.default_rng(0).permutation(rows)
  ranked = shuffled[np.argsort(labels[shuffled].astype(str), stable=True)]
  return [np.sort(ranked[n::_PARTS]) for n in range(_PARTS)]


def _new_ids(taken: np.ndarray, count: int) -> np.ndarray:
  numbers = tables.numbers(taken)
  first = 1 if numbers is None else int(numbers.max(initial=0)) + 1
  return np.array([str(first + n) for n in range(count)], object)
