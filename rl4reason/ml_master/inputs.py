"""Chooses the files that a task's scripts may see. Only what is known to be public is mounted."""

import itertools
import logging
import re
from pathlib import Path

from rl4reason.data.fields import plain_name
from rl4reason.data.files import read_rows
from rl4reason.data.formats.text import read_pieces
from rl4reason.data.values import as_text
from rl4reason.ml_master import tables
from rl4reason.ml_master.tables import Table
from rl4reason.runtime.errors import UserError, abridge

SAMPLE = re.compile(r"(?i)sample.?submission.*csv")
_TABLES = (".csv", ".tsv", ".parquet", ".jsonl", ".json")
# Training data may have any ending. Test data may only say what kind of input it is.
_USUAL_NAMES = re.compile(
  r"(?i)description\.md|(?:[xy][-_])?train(?:ing)?(?:[-_.].*)?|images?|audio|videos?"
  r"|(?:x[-_])?test(?:[-_](?:x|data|set|features|images?|audio|videos?))?(?:\.\w+)*"
)
_ROWS_COMPARED = 1000

_log = logging.getLogger(__name__)


def public_inputs(folder: Path, description: str, scratch: Path) -> dict[str, Path]:
  """Returns a task folder's public files and folders, by name.

  All of MLE-bench's prepared/public is public. A flat folder may also hold answers or a workdir, so
  there a file needs a usual name, or must be a table without labels that the description names.
  """
  paths = {x.name: x.absolute() for x in sorted(folder.iterdir()) if x.exists()}
  samples = [path for name, path in paths.items() if SAMPLE.fullmatch(name)]
  if folder.name == "public" or not samples:
    return {name: x for name, x in paths.items() if not (x / "journal.jsonl").exists()}
  sample = tables.read(samples[0])

  def is_public(name: str, path: Path) -> bool:
    if path.is_dir() and (scratch.is_relative_to(path) or (path / "journal.jsonl").exists()):
      return False
    is_named = re.search(rf"(?<![\w.]){re.escape(name)}\b", description)
    is_usual = SAMPLE.fullmatch(name) or _USUAL_NAMES.fullmatch(name)
    return bool(is_usual or (is_named and _is_side_table(path, sample)))

  inputs = {name: path for name, path in paths.items() if is_public(name, path)}
  if hidden := paths.keys() - inputs.keys():
    _log.info("Scripts do not see %s. They would in prepared/public/.", abridge(sorted(hidden)))
  return {name: _without_test_labels(path, sample, scratch) for name, path in inputs.items()}


def inputs_for_validation(inputs: dict[str, Path], train: Table, sample: Table) -> dict[str, Path]:
  """Returns the inputs that cannot give away the labels of training rows that are held out.

  An archive or an array could be a copy of train.csv, so only tables that can be checked remain.
  """
  kept = {
    name: path
    for name, path in inputs.items()
    if name in ("train.csv", "test.csv", "description.md")
    or SAMPLE.fullmatch(name)
    or _is_side_table(path, sample, train)
  }
  if hidden := inputs.keys() - kept.keys():
    _log.info("Scripts do not see %s, which may hold validation labels.", abridge(sorted(hidden)))
  return kept


def _is_side_table(path: Path, sample: Table, train: Table | None = None) -> bool:
  """Returns whether a file is a table in which no column is a target, by name or by content."""
  if not path.is_file() or not path.name.lower().removesuffix(".gz").endswith(_TABLES):
    return False
  key, *targets = sample
  try:
    rows = [x for _, x in itertools.islice(read_rows(path, columns=[key]), _ROWS_COMPARED)]
    columns = {name: [as_text(row.get(name)) for row in rows] for name in (rows or [{}])[0]}
  except UserError:
    return False
  if {*map(plain_name, columns)} & {*map(plain_name, targets)}:
    return False
  # An id with as many values as there are targets is an answer key under other names.
  if len(columns) == len(sample) and set(columns.get(key, ())) & set(sample[key]):
    return False
  labels = [list(train[name][:_ROWS_COMPARED]) for name in targets] if train else []
  return not any(column in labels for column in columns.values())


def _without_test_labels(path: Path, sample: Table, scratch: Path) -> Path:
  """Returns `path`, or for a test table that has the targets' columns, a copy without them."""
  if "test" not in path.name.lower() or path.suffix != ".csv" or SAMPLE.fullmatch(path.name):
    return path
  with path.open("rb") as file:
    names = tables.parse(next(read_pieces(file, str(path)), "").encode())
  if "train" in path.name.lower() or not (targets := names.keys() & list(sample)[1:]):
    return path
  table = {name: x for name, x in tables.read(path).items() if name not in targets}
  (copy := scratch / path.name).write_bytes(tables.written(table))
  return copy
