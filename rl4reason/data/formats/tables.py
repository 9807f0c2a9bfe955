"""CSV and TSV, as spreadsheets write them."""

import csv
import itertools
import logging
import re
from collections.abc import Iterable, Iterator

from rl4reason.data.formats import HeaderScore, Row
from rl4reason.data.formats.look_ahead import LookAhead
from rl4reason.data.formats.text import MAX_ROW_CHARACTERS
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
    rows, is_warned = LookAhead(self._rows()), False
    may_differ = decimal == "," or (decimal is None and self.delimiter == ";")
    for origin, row in rows:
      label, *others = row.values()
      if label.casefold() in ("total", "sum") and not any(map(str.isalpha, "".join(others))):
        _log.warning("%s is a row of totals, and is left out.", origin)
        continue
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
      yield origin, row

  def _rows(self) -> Iterator[Row]:
    header: list[str] = []
    for origin, cells in self._records():
      if not header:
        header = [cell or f"column {n}" for n, cell in enumerate(cells, 1)]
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
    reader = csv.reader(self._lines, delimiter=self.delimiter, skipinitialspace=True, strict=True)
    while True:
      origin = f"{self._name}, line {self._start + reader.line_num + 1}"
      try:
        cells = [cell.strip() for cell in next(reader)]
      except StopIteration:
        return
      except csv.Error as error:
        raise UserError(
          f"{origin} has a quoted cell that is not closed properly ({error}). "
          'Write a quote inside a quoted cell as "".'
        ) from None
      if any(cells):
        yield origin, cells


def _decimal_mark(rows: Iterable[dict[str, str]]) -> str | None:
  """Returns the decimal mark of the first number that can be read in only one way."""
  for cell in (cell for row in rows for cell in row.values() if not _EITHER_WAY.fullmatch(cell)):
    if "," in cell and _COMMA_NUMBER.fullmatch(cell):
      return ","
    if _POINT_NUMBER.fullmatch(cell):
      return "."
  return None


def _whole_lines(pieces: Iterator[str], name: str) -> Iterator[str]:
  """Spaces at the end of a line are dropped after a quote, where the reader would refuse them."""
  parts: list[str] = []
  size, number = 0, 1
  for piece in itertools.chain(pieces, ["\n"]):
    parts.append(piece)
    if (size := size + len(piece)) > MAX_ROW_CHARACTERS:
      raise UserError(f"{name}, line {number} is over {MAX_ROW_CHARACTERS:,} characters long.")
    if piece.endswith("\n"):
      line = "".join(parts)
      bare = line.rstrip(" \n")
      yield f"{bare}\n" if bare.endswith('"') else line
      parts, size, number = [], 0, number + 1
