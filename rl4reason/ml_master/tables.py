"""CSV files as columns of text, and submissions checked against their sample."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from rl4reason.ml_master.metrics import Metric
from rl4reason.runtime.errors import UserError, abridge

Table = dict[str, np.ndarray]

MISSING = ("", "NA", "NaN", "nan", "N/A", "null")
_TRUTHS = {"true": "1", "false": "0"}


class Invalid(UserError):
  """A table that is not as it must be. The message goes on from the table's name."""


def parse(data: bytes) -> Table:
  try:
    first = data[: 2**20].decode("utf-8-sig", errors="replace").lstrip("\r\n").partition("\n")[0]
    names = next(csv.reader([first.rstrip("\r")]), [])
    options = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
    quoted = pyarrow.csv.ParseOptions(newlines_in_values=True)
    table = pyarrow.csv.read_csv(io.BytesIO(data), parse_options=quoted, convert_options=options)
    if len(set(table.column_names)) < table.num_columns:
      raise Invalid("has two columns of one name")
    return {name: table[name].cast(pa.string()).to_numpy() for name in table.column_names}
  except (pa.ArrowException, csv.Error, UnicodeError) as error:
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
  """The mean over the columns after the first. Both tables have the same rows in the same order."""
  scores = []
  for name in list(truths)[1:]:
    truth, guess = (np.array(list(map(_plain, x[name]))) for x in (truths, predictions))
    if metric.wants != "label":
      if (values := numbers(predictions[name])) is None:
        raise Invalid(f"has a value in {name} that is no finite number")
      guess = values
      truth = truth == max(truth) if metric.wants == "chance" else truth.astype(float)
    with np.errstate(all="ignore"):
      scores.append(metric.score(truth, guess))
  if not np.isfinite(scores).all():
    raise Invalid(f"has no finite {metric.name}")
  return float(np.mean(scores))


def _plain(text: str) -> str:
  """1, 1.0 and True are one label."""
  return _TRUTHS.get(text.strip().lower(), text.strip().removesuffix(".0"))
