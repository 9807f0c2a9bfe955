"""Chooses the files that a task's scripts may see. Only what is known to be public is mounted."""

import itertools
import logging
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from rl4reason.data.fields import plain_name
from rl4reason.data.files import path_stem, read_rows
from rl4reason.data.values import as_text
from rl4reason.ml_master import submissions, tables
from rl4reason.ml_master.folds import LabelledTables, stratified_fifths
from rl4reason.ml_master.submissions import Sample
from rl4reason.ml_master.tables import Table
from rl4reason.runtime.errors import UserError, abridge, suggest

SAMPLE = re.compile(
  r"(?i)(?:\w*_)?(?:sample.?submission|submission.?(?:sample|example|format)).*\.[ct]sv(?:\.gz)?"
)
_TABLES = (".csv", ".tsv", ".parquet", ".jsonl", ".json")
# Training data may have any ending. Test data may only say what kind of input it is.
_USUAL_NAMES = re.compile(
  r"(?i)description\.md|images?|audio|videos?"
  r"|(?:[xy][-_])?train(?:ing)?(?:[-_. ].*|(?:data|set)\..*)?"
  r"|(?:x[-_])?test(?:ing)?(?:[-_ ]?(?:x|data|set|features|images?|audio|videos?))?(?:\.\w+)*"
)
_ROWS_COMPARED = 1000

_FEWEST_ROWS = 50

_log = logging.getLogger(__name__)


def find_sample(folder: Path) -> Path:
  """Returns the folder's sample submission."""
  if found := [x for x in sorted(folder.iterdir()) if SAMPLE.fullmatch(x.name)]:
    return found[0]
  raise UserError(
    f"{folder} has no sample_submission.csv. For a single table, give it and --target. For an "
    "MLE-bench task whose sample has another name, give MLE-bench's checkout as --registry."
  )


def find_table(inputs: Mapping[str, Path], part: str) -> Path | None:
  """Returns the table of a part, "train" or "test", under any usual spelling of its file's name."""
  pattern = rf"(?i){part}(?:ing)?(?:[-_ ]?(?:data|set))?\.(?:[ct]sv|parquet|jsonl?)(?:\.gz)?"
  names = sorted((x for x in inputs if re.fullmatch(pattern, x)), key=len)
  return inputs[names[0]] if names else None


def read_sample(path: Path, folder: Path) -> Sample:
  """Reads a sample submission, and tells its targets by the columns of the folder's test table."""
  if not (table := tables.read(path)):
    raise UserError(f"The sample submission {path} has no rows.")
  test = find_table({x.name: x for x in folder.iterdir()}, "test")
  return Sample.of(table, _columns_of(test, list(table)[:1]) if test else ())


def public_inputs(folder: Path, description: str, sample: Sample, scratch: Path) -> dict[str, Path]:
  """Returns a task folder's public files and folders, by name.

  All of MLE-bench's prepared/public is public. A flat folder may also hold answers or a workdir, so
  there a file needs a usual name, or must be a table without labels that the description names.
  """
  paths = {x.name: x.absolute() for x in sorted(folder.iterdir()) if x.exists()}
  if folder.name == "public":
    return {name: x for name, x in paths.items() if not (x / "journal.jsonl").exists()}

  def is_public(name: str, path: Path) -> bool:
    if path.is_dir() and (scratch.is_relative_to(path) or (path / "journal.jsonl").exists()):
      return False
    is_named = re.search(rf"(?<![\w.]){re.escape(name)}\b", description)
    is_usual = SAMPLE.fullmatch(name) or _USUAL_NAMES.fullmatch(name)
    return bool(is_usual or (is_named and _is_side_table(path, sample)))

  inputs = {name: path for name, path in paths.items() if is_public(name, path)}
  if hidden := paths.keys() - inputs.keys() - {"private"}:
    _log.info("Scripts do not see %s. They would in prepared/public/.", abridge(sorted(hidden)))
  shown = (_without_test_labels(path, sample, scratch) for path in inputs.values())
  return {path.name: path for path in shown}


def inputs_for_validation(
  inputs: dict[str, Path], data: LabelledTables, sample: Sample
) -> dict[str, Path]:
  """Returns the inputs that cannot give away the labels of training rows that are held out.

  An archive or an array could be a copy of train.csv, so only tables that can be checked remain.
  """
  rewritten = [find_table(inputs, part) for part in ("train", "test")]
  others = {name: path for name, path in inputs.items() if path not in rewritten}
  labels = {
    x: data.train[x] for x in ([data.class_column] if data.class_column else sample.targets)
  }
  kept = {
    name: path
    for name, path in others.items()
    if name == "description.md" or SAMPLE.fullmatch(name) or _is_side_table(path, sample, labels)
  }
  if hidden := others.keys() - kept.keys():
    _log.info("Scripts do not see %s, which may hold validation labels.", abridge(sorted(hidden)))
  return kept


def _is_side_table(path: Path, sample: Sample, labels: Table | None = None) -> bool:
  """Returns whether a file is a table in which no column is a target, by name or by content."""
  if not path.is_file() or not path.name.lower().removesuffix(".gz").endswith(_TABLES):
    return False
  key, targets = [*sample.keys, "id"][0], [*sample.targets, *(labels or ())]
  try:
    rows = [x for _, x in itertools.islice(read_rows(path, columns=[key]), _ROWS_COMPARED)]
    columns = {name: [as_text(row.get(name)) for row in rows] for name in (rows or [{}])[0]}
  except UserError:
    return False
  if {*map(plain_name, columns)} & {*map(plain_name, targets)}:
    return False
  # An id with as many values as there are targets is an answer key under other names.
  if len(columns) == len(sample.table) and set(columns.get(key, ())) & set(
    sample.table.get(key, ())
  ):
    return False
  known = [list(x[:_ROWS_COMPARED]) for x in (labels or {}).values()]
  return not any(column in known for column in columns.values())


def _without_test_labels(path: Path, sample: Sample, scratch: Path) -> Path:
  """Returns `path`, or for a test table that has the targets' columns, a copy without them."""
  name = path.name.lower()
  is_table = path.is_file() and name.removesuffix(".gz").endswith(_TABLES)
  if not is_table or "test" not in name or "train" in name or SAMPLE.fullmatch(name):
    return path
  if set(sample.targets).isdisjoint(_columns_of(path, sample.header_names)):
    return path
  table = tables.read(path, sample.header_names)
  (copy := scratch / f"{path_stem(path)}.csv").write_bytes(
    tables.written({name: x for name, x in table.items() if name not in sample.targets})
  )
  return copy


def _columns_of(path: Path, names: list[str]) -> list[str]:
  return next((list(row) for _, row in read_rows(path, columns=names)), [])


def write_task(source: Path, target: str, folder: Path, metric: str | None = None) -> str:
  """Writes a task in which a fifth of the table's labelled rows are a hidden test set.

  Returns:
    The metric: `metric` if it is given, or else RMSE for amounts and accuracy for classes.
  """
  table = tables.tidy(tables.read(source, [target]))
  if target not in table:
    raise UserError(f"{source} has no column '{target}'. {suggest(target, table)}")
  known = np.flatnonzero(tables.is_known(table[target]))
  if len(known) < _FEWEST_ROWS:
    raise UserError(f"{source} has only {len(known)} rows with a {target}; a search needs 50.")
  classes = sorted(set(map(tables.plain, table[target][known])))
  is_amount = tables.is_amount(table[target])
  if len(classes) < 2 or (not is_amount and 2 * len(classes) > len(known)):
    raise UserError(
      f"The column '{target}' of {source} has {len(classes)} different values in {len(known)} "
      f"rows, such as {classes[-1]!r:.40}. A target must hold numbers, or classes that recur."
    )

  key = next(x for x in ("row", "row_", "row__") if x not in table)
  table = {key: np.arange(1, tables.length(table) + 1).astype(str).astype(object), **table}
  test = tables.rows_of(table, held := stratified_fifths(table[target], known)[2])
  train = tables.rows_of(table, np.setdiff1d(known, held))
  answers = {target: test[target]}
  guesses = {target: np.resize(train[target][:1], len(held))}
  if metric == "log_loss" and len(classes) > 2 and not is_amount:
    answers = submissions.one_hot(test[target], classes)
    guesses = {x: np.full(len(held), str(1 / len(classes)), object) for x in classes}

  files = {
    "train.csv": train,
    "test.csv": {name: x for name, x in test.items() if name != target},
    "sample_submission.csv": {key: test[key], **guesses},
  }
  tables.write_all(files, folder)
  tables.write_all({"answers.csv": {key: test[key], **answers}}, folder / "private")
  (folder / "description.md").write_text("Predict the sample submission's last column.")
  if len(guesses) > 1:
    (folder / "description.md").write_text(f"Predict the chance of each class of {target}.")
  return metric or ("rmse" if is_amount else "accuracy")
