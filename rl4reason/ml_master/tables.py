"""A task's tables, as columns of text."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from rl4reason.data.files import read_rows, read_table_bytes
from rl4reason.data.formats import Row
from rl4reason.data.values import as_text
from rl4reason.runtime.errors import UserError

Table = dict[str, np.ndarray]

_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "?")
_TRUTHS = {"true": "1", "false": "0"}
_AMOUNT = re.compile(r"(-?)[$\u20ac\u00a3]? ?(\d{1,3}(?:,\d{3})+|\d+)(\.\d+)? ?[%\u20ac]?")
_MOSTLY, _MOST_CLASSES = 0.9, 20


class InvalidTable(UserError):
  """A table that is not as it must be. The message goes on from the table's name."""


def read(path: Path, columns: Sequence[str] = ("id",)) -> Table:
  """Returns a data file's columns. The names in `columns` help to find its header."""
  return _as_columns(read_rows(path, columns=columns))


def parse(data: bytes, columns: Sequence[str] = ("id",)) -> Table:
  """Returns the columns of a CSV file that a script wrote. Raises `InvalidTable` if it is none."""
  try:
    table = _as_columns(read_table_bytes(data, "its text", columns))
  except UserError as error:
    raise InvalidTable(f"is no CSV file ({error!s:.200})") from None
  if not table:
    raise InvalidTable("is no CSV file with a header and rows")
  return table


def _as_columns(rows: Iterable[Row]) -> Table:
  columns: dict[str, list[str]] = {}
  for count, (_, row) in enumerate(rows):
    for name in row:
      columns[name] = columns.get(name) or [""] * count
    for name, column in columns.items():
      column.append(as_text(row.get(name)))
  return {name: np.array(column, object) for name, column in columns.items()}


def written(table: Table) -> bytes:
  """Returns a table as a CSV file in UTF-8."""
  (writer := csv.writer(text := io.StringIO(), lineterminator="\n")).writerow(table)
  writer.writerows(zip(*table.values(), strict=True))
  return text.getvalue().encode(errors="replace")


def write_all(named: Mapping[str, Table], folder: Path) -> dict[str, Path]:
  """Writes tables to a new `folder` as UTF-8 CSV files, and returns their paths by name."""
  folder.mkdir(parents=True)
  for name, table in named.items():
    (folder / name).write_bytes(written(table))
  return {name: folder / name for name in named}


def rows_of(table: Table, rows: Sequence[int] | np.ndarray | slice) -> Table:
  """Returns some rows of a table."""
  return {name: column[rows] for name, column in table.items()}


def length(table: Table) -> int:
  """Returns the number of rows."""
  return len(next(iter(table.values()), ()))


def is_known(column: np.ndarray) -> np.ndarray:
  """Returns whether each cell has a value, rather than being empty or saying "n/a"."""
  return np.array([x.lower() not in _MISSING for x in column], bool)


def numbers(column: np.ndarray) -> np.ndarray | None:
  """Returns a column's values if all are finite numbers, or true and false, and otherwise None."""
  try:
    values = np.array([float(_TRUTHS.get(x.lower(), x)) for x in map(str, column)])
  except ValueError:
    return None
  return values if np.isfinite(values).all() else None


def plain(text: str) -> str:
  """Returns one spelling for 1, 1.0 and True, which are the same label."""
  return _TRUTHS.get(text.strip().lower(), text.strip().removesuffix(".0"))


def is_amount(column: np.ndarray) -> bool:
  """Returns whether a column's known values are numbers, and too varied to be classes."""
  values = numbers(column[is_known(column)])
  return values is not None and (len(set(values)) > _MOST_CLASSES or bool((values % 1).any()))


def tidy(table: Table, keep: Sequence[str] = ()) -> Table:
  """Returns a table whose columns of amounts hold plain numbers or nothing.

  "$1,200" becomes 1200, a stray "n/a" or "ask" becomes empty, and a row of units under the header
  is dropped. The columns in `keep`, such as ids, stay as they are.
  """
  amounts = {name: x for name in table if name not in keep and (x := _amounts(table[name]))}
  has_units = (
    any(is_known(table[name][:1]).any() for name in amounts)
    and not any(x[0] for x in amounts.values())
    and all(numbers(column[:1]) is None for column in table.values())
  )
  table = table | {name: np.array(x, object) for name, x in amounts.items()}
  return rows_of(table, slice(1, None)) if has_units else table


def _amounts(column: np.ndarray) -> list[str]:
  """Returns each cell as a plain number or as "", if the column is mostly amounts, or else []."""
  cells = list(map(_plain_number, column))
  found = np.array([x for x in cells if x], object)
  is_mostly_numbers = len(found) >= _MOSTLY * is_known(column).sum()
  return cells if is_mostly_numbers and is_amount(found) else []


def _plain_number(text: str) -> str:
  if match := _AMOUNT.fullmatch(text):
    return "".join(match.groups("")).replace(",", "")
  try:
    return text if np.isfinite(float(text)) else ""
  except ValueError:
    return ""
