"""CSV files as columns of text, and submissions checked against their sample."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from rl4reason.data.formats.text import read_pieces
from rl4reason.ml_master.metrics import Metric
from rl4reason.runtime.errors import UserError, abridge

Table = dict[str, np.ndarray]

MISSING = ("", "NA", "NaN", "nan", "N/A", "null")
_TRUTHS = {"true": "1", "false": "0"}


class Invalid(UserError):
  """A table that is not as it must be. The message goes on from the table's name."""


def parse(data: bytes) -> Table:
  """Returns the columns of a CSV file in any encoding that data files may have."""
  try:
    pieces = read_pieces(io.BufferedReader(io.BytesIO(data)), "its text")
    data = b"".join(piece.encode() for piece in pieces)
  except UserError as error:
    raise Invalid(f"is no CSV file ({error})") from None
  try:
    names = next(csv.reader([io.BytesIO(data.lstrip(b"\n")).readline().decode()]), [])
    options = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
    quoted = pyarrow.csv.ParseOptions(newlines_in_values=True)
    table = pyarrow.csv.read_csv(io.BytesIO(data), parse_options=quoted, convert_options=options)
    if len(set(table.column_names)) < table.num_columns:
      raise Invalid("has two columns of one name")
    return {name: table[name].cast(pa.string()).to_numpy() for name in table.column_names}
  except (pa.ArrowException, csv.Error) as error:
    raise Invalid(f"is no CSV file ({error!s:.200})") from None


def read(path: Path) -> Table:
  try:
    return parse(path.read_bytes())
  except Invalid as error:
    raise UserError(f"{path} {error}.") from None


def written(table: Table) -> bytes:
  (writer := csv.writer(text := io.StringIO(), lineterminator="\n")).writerow(table)
  writer.writerows(zip(*table.values(), strict=True))
  return text.getvalue().encode(errors="replace")


def write_all(named: Mapping[str, Table], folder: Path) -> dict[str, Path]:
  """Writes tables to a new `folder` as UTF-8 CSV files, and returns their paths by name."""
  folder.mkdir(parents=True)
  for name, table in named.items():
    (folder / name).write_bytes(written(table))
  return {name: folder / name for name in named}


def rows_of(table: Table, rows: Sequence[int] | np.ndarray) -> Table:
  return {name: column[rows] for name, column in table.items()}


def numbers(column: np.ndarray) -> np.ndarray | None:
  """None unless all are finite numbers, or true and false."""
  try:
    values = np.array([float(_TRUTHS.get(x.lower(), x)) for x in map(str, column)])
  except ValueError:
    return None
  return values if np.isfinite(values).all() else None


def conformed(submission: Table, sample: Table) -> Table:
  """`submission` in the sample's order, if it has the same columns and ids, and no gaps."""
  if set(submission) != set(sample):
    raise Invalid(f"has the columns {abridge(submission):.300}, not {abridge(sample)}")
  key, *targets = sample
  if len(submission[key]) != len(sample[key]):
    raise Invalid(f"has {len(submission[key])} rows, not {len(sample[key])}")
  if not targets:
    return submission
  places = {_plain(x): n for n, x in enumerate(submission[key])}
  if missing := [x for x in sample[key] if _plain(x) not in places]:
    raise Invalid(f"lacks the ids {abridge(missing)}")
  in_order = len(places) < len(sample[key])  # Ids that repeat cannot be looked up.
  order = np.arange(len(sample[key])) if in_order else [places[_plain(x)] for x in sample[key]]
  for name in targets:
    if numbers(sample[name]) is not None and numbers(submission[name]) is None:
      raise Invalid(f"has a value in {name} that is no finite number")
    if "" in submission[name] and "" not in sample[name]:
      raise Invalid(f"has an empty value in {name}")
  return {key: sample[key]} | {name: submission[name][order] for name in targets}


def score(metric: Metric, truths: Table, predictions: Table) -> float:
  """Scores the target columns, which are all but the first.

  Args:
    metric: the metric to compute.
    truths: the right answers.
    predictions: a submission with the same rows, in the same order.

  Returns:
    The multi-class log loss if `is_multi_class`, and otherwise the mean of the columns' scores.
  """
  targets = list(truths)[1:]
  wanted = [np.array(list(map(_plain, truths[name]))) for name in targets]
  guesses = [_predicted(metric, predictions, name) for name in targets]
  try:
    with np.errstate(all="ignore"):
      value = _score_columns(metric, wanted, guesses)
  except ValueError as error:
    raise Invalid(f"has no finite {metric.name} ({error!s:.200})") from None
  if not np.isfinite(value):
    raise Invalid(f"has no finite {metric.name}")
  return value


def is_multi_class(metric: Metric, columns: Sequence[np.ndarray]) -> bool:
  """Returns whether `metric` is a log loss and the true `columns` are one-hot, one for a class."""
  if metric.name != "log_loss" or len(columns) < 2:
    return False
  values: list[Any] = list(map(numbers, columns))
  if any(x is None for x in values) or len(set(map(len, values))) > 1:
    return False
  return bool(np.isin(values, (0, 1)).all() and (np.sum(values, 0) == 1).all())


def _score_columns(metric: Metric, wanted: list[np.ndarray], guesses: list[np.ndarray]) -> float:
  # A log loss is told its classes, since a fold may lack a rare one.
  if is_multi_class(metric, wanted):
    chances = np.column_stack(guesses) / np.sum(guesses, 0)[:, None]  # Rescaled, as on Kaggle.
    return metric.score(np.array(wanted, float).argmax(0), chances, labels=range(len(wanted)))
  options = {"labels": [False, True]} if metric.name == "log_loss" else {}
  if metric.wants == "chance":  # That of the last class in alphabetical order, such as 1 or yes.
    wanted = [(x == max(x)) & (set(x) != {"0"}) for x in wanted]
  elif metric.wants == "number":
    wanted = [x.astype(float) for x in wanted]
  pairs = zip(wanted, guesses, strict=True)
  return float(np.mean([metric.score(truth, guess, **options) for truth, guess in pairs]))


def _predicted(metric: Metric, predictions: Table, name: str) -> np.ndarray:
  if metric.wants == "label":
    return np.array(list(map(_plain, predictions[name])))
  if (values := numbers(predictions[name])) is None:
    raise Invalid(f"has a value in {name} that is no finite number")
  return values


def _plain(text: str) -> str:
  """1, 1.0 and True are one label."""
  return _TRUTHS.get(text.strip().lower(), text.strip().removesuffix(".0"))
