"""CSV and TSV, as spreadsheets write them."""

import collections
import contextlib
import csv
import io
import itertools
import logging
import math
import re
from collections.abc import Iterable, Iterator

from rl4reason.data.formats import HeaderScore, LookAhead, Row
from rl4reason.data.formats.text import MAX_ROW_CHARACTERS
from rl4reason.data.values import unpadded
from rl4reason.runtime.errors import UserError

MAX_TITLE_LINES = 50
_DELIMITERS = ",;\t|"
_COMMA_NUMBER = re.compile(r"-?(?:\d+|[1-9]\d{0,2}(?:[.\s]\d{3})+)(?:,\d+)?")
_POINT_NUMBER = re.compile(r"-?[\d,]*\d\.\d+")
_EITHER_WAY = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")

_log = logging.getLogger(__name__)


class Table:
  """Reads the rows of a CSV or TSV file.

  The header is the first line that best names the needed fields. Lines above it are skipped.
  """

  def __init__(self, pieces: Iterator[str], name: str, score: HeaderScore) -> None:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = _whole_lines(pieces, name)
    top = list(itertools.islice(lines, MAX_TITLE_LINES + 1))
    # csv.Sniffer would choose the comma in a header such as `question;answer;Price, EUR`.
    candidates = [(n, delimiter) for n in range(len(top)) for delimiter in _DELIMITERS]

    def cells(candidate: tuple[int, str]) -> list[str]:
      return next(csv.reader([top[candidate[0]]], delimiter=candidate[1], skipinitialspace=True))

    self._start, self.delimiter = best = max(candidates, key=lambda c: score(cells(c)))
    if not score(cells(best)):
      first = next(line.strip() for line in top if line.strip())
      raise UserError(
        f"{name} has no header that names a question and an answer column; its first line is "
        f"{first!r:.100}. Add a header, or name the columns with question_field and answer_field."
      )
    self._name, self._lines = name, itertools.chain(top[self._start :], lines)

  def rows(self, decimal: str | None) -> Iterator[Row]:
    """Yields the rows, with a point as the decimal mark of their numbers.

    Spreadsheets use semicolons where 2,5 means 2.5. In such a file a number like 1.200 is read with
    the mark that the other numbers show, or with a warning if none shows one.
    """
    rows, is_warned, totals = LookAhead(self._rows()), False, _Totals()
    may_differ = decimal == "," or (decimal is None and self.delimiter == ";")
    for origin, row in rows:
      if may_differ and not is_warned and not decimal:
        decimal = _decimal_mark([row])
        if not decimal and (unsure := next(filter(_EITHER_WAY.fullmatch, row.values()), None)):
          decimal = _decimal_mark(rows.upcoming())
          if is_warned := not decimal:
            message = (
              "%s: %s is read as %s, and others like it too. Set decimal to . or , to choose."
            )
            _log.warning(message, origin, unsure, unsure.replace(",", ""))
      for key, cell in row.items() if may_differ else ():
        if _COMMA_NUMBER.fullmatch(cell) and (decimal == "," or not _EITHER_WAY.fullmatch(cell)):
          row[key] = re.sub(r"[.\s]", "", cell).replace(",", ".")
      if totals.are_in(row):
        _log.warning("%s is a row of totals, and is left out.", origin)
      else:
        yield origin, row

  def _rows(self) -> Iterator[Row]:
    header: list[str] = []
    for origin, cells in self._records():
      if not header:
        header = [cell.strip() or f"column {n}" for n, cell in enumerate(cells, 1)]
        width = len(list(itertools.dropwhile(lambda cell: not cell, reversed(cells))))
        first = cells
        if repeated := [name for name in header if header.count(name) > 1]:
          raise UserError(f"{origin} has two columns named '{repeated[0]}'. Rename one.")
      elif any(cells[width:]):
        raise UserError(
          f"{origin} has more cells than the header's {width}. "
          f"Put double quotes around a cell that holds {self.delimiter!r}."
        )
      elif cells != first:  # Joined files repeat their header.
        yield origin, dict(zip(header[:width], cells, strict=False))

  def _records(self) -> Iterator[tuple[str, list[str]]]:
    """Yields the origin and the cells of each row that is not blank."""
    number = self._start + 1
    for line in self._lines:
      origin, lines = f"{self._name}, line {number}", [line.removeprefix("\ufeff")]
      if '"' in line:
        cells = self._quoted_cells(lines, origin)
      else:
        cells = list(map(unpadded, lines[0].split(self.delimiter)))
      number += len(lines)
      if any(cells):
        yield origin, cells

  def _quoted_cells(self, lines: list[str], origin: str) -> list[str]:
    """Reads the row that starts with `lines`, and adds to them any more lines that it takes."""

    def pulled() -> Iterator[str]:
      quotes = 0
      while True:
        quotes += lines[-1].count('"')
        # The reader would refuse spaces after the last cell's closing quote.
        yield lines[-1] if quotes % 2 else lines[-1].rstrip(" \r\n") + "\n"
        if (line := next(self._lines, None)) is None:
          return
        lines.append(line)

    reader = csv.reader(pulled(), delimiter=self.delimiter, skipinitialspace=True, strict=True)
    try:
      cells = next(reader)
    except csv.Error as error:
      raise UserError(
        f"{origin} has a quoted cell that is not closed properly ({error}). "
        'Write a quote inside a quoted cell as "".'
      ) from None
    return [x if (bare := unpadded(x)) == x or _is_quoted(x, lines) else bare for x in cells]


class _Totals:
  """Adds up a table's columns, to tell a row of totals from a question that reads "Total"."""

  def __init__(self) -> None:
    self._sums = collections.defaultdict[str, float](float)

  def are_in(self, row: dict[str, str]) -> bool:
    """Returns whether `row` holds the totals of the rows before it. Otherwise it is added."""
    numbers = {}
    for name, cell in row.items():
      if len(cell) < 30 and cell[-1:].isdigit():
        with contextlib.suppress(ValueError):
          numbers[name] = float(cell.replace(",", ""))
    label, *others = row.values()
    if len(label) < 6 and label.casefold() in ("total", "sum"):
      agree = (math.isclose(x, self._sums[name], rel_tol=1e-3) for name, x in numbers.items())
      if not any(map(str.isalpha, "".join(others))) and (not numbers or any(agree)):
        return True
    for name, x in numbers.items():
      self._sums[name] += x
    return False


def _is_quoted(cell: str, lines: list[str]) -> bool:
  return '"{}"'.format(cell.replace('"', '""')) in "".join(lines)


def _decimal_mark(rows: Iterable[dict[str, str]]) -> str | None:
  """Returns the decimal mark of the first number that can be read in only one way."""
  for cell in (cell for row in rows for cell in row.values() if not _EITHER_WAY.fullmatch(cell)):
    if "," in cell and _COMMA_NUMBER.fullmatch(cell):
      return ","
    if _POINT_NUMBER.fullmatch(cell):
      return "."
  return None


def _whole_lines(pieces: Iterator[str], name: str) -> Iterator[str]:
  """Yields the lines of a text. Those that end as the first one does end in "\\n" instead."""
  rest, number, ending = "", 1, None
  for piece in itertools.chain(filter(None, pieces), [""]):
    rest += piece
    if len(rest) > MAX_ROW_CHARACTERS:
      raise UserError(f"{name}, line {number} is over {MAX_ROW_CHARACTERS:,} characters long.")
    if not rest or (piece and "\n" not in piece and "\r" not in piece):
      continue
    lines = io.StringIO(rest, newline="").readlines()
    rest = lines.pop() if piece else ""  # The next piece may go on with it, be it with a "\n".
    for line in lines:
      ending = ending or line[len(line.rstrip("\r\n")) :] or "\n"
      yield line if ending == "\n" or not line.endswith(ending) else line[: -len(ending)] + "\n"
    number += len(lines)
