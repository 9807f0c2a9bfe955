"""Reads and appends to JSON Lines logs, such as metrics.jsonl, on a disk or in a bucket."""

import itertools
import json
import logging
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import copy, in_bucket, remove, replacing, write_bytes, writing

Row = Mapping[str, Any]

_log = logging.getLogger(__name__)


def read_lines(path: Path) -> Iterator[bytes]:
  """Yields the complete lines of the log at `path`, or nothing if it does not exist.

  Lines that are still in a bucket's segments (see `Log`) are included. A last line that was cut
  short by a crash is left out.
  """
  count = 0
  for first, part in [(0, path), *_segments(path)]:
    # Skips a segment that was merged into the file, but not deleted before the run was killed.
    if first == count and part.exists():
      with part.open("rb") as file:
        for line in file:
          if line.endswith(b"\n"):
            count += 1
            yield line


def read_rows(path: Path) -> list[dict[str, Any]]:
  """Returns the rows of the log at `path`. A line that is not JSON raises a `UserError`."""
  rows: list[dict[str, Any]] = []
  try:
    for line in read_lines(path):
      rows.append(json.loads(line))
  except ValueError:
    raise UserError(f"{path} is damaged: line {len(rows) + 1} is not JSON.") from None
  return rows


def write_rows(path: Path, rows: Iterable[Row]) -> None:
  """Replaces the file at `path` with `rows`, in one atomic step."""
  write_bytes(path, "".join(map(_line, rows)).encode())


class Log:
  """A JSON Lines file that a run appends to, and that survives a crash.

  A bucket cannot append, so there each write makes a separate object, a segment, which is named
  for the number of its first line. Opening or closing the log merges the segments into the file.

  Attributes:
    count: the number of rows in the log.
  """

  def __init__(self, path: Path, last_step: int | None = None) -> None:
    """Opens the log, and drops the rows that the resumed run will write again.

    Args:
      path: the file, which need not exist yet.
      last_step: for a log of training steps, the last step to keep. With None, the rows before
        the first damaged line are kept, and the caller continues from row `count`.
    """
    self._path, self.count = path, 0
    if in_bucket(path):
      self._rewrite()
    elif path.exists():  # Truncating in place works even when the disk is full.
      lengths = list(map(len, read_lines(path)))
      self.count = len(lengths)
      if sum(lengths) < path.stat().st_size:
        _log.warning("%s is cut short in line %d. That one is done again.", path, self.count + 1)
        os.truncate(path, sum(lengths))
    if last_step is None:
      self._drop_from_first_damaged_line()
    else:
      rows = [row for row in read_rows(path) if row["step"] <= last_step]
      write_rows(path, rows)
      self.count = len(rows)

  def write(self, *rows: Row) -> None:
    """Appends `rows`, and returns once they are safely stored."""
    if in_bucket(self._path):
      write_rows(_segment_folder(self._path) / f"{self.count:09}", rows)
    else:
      with writing(self._path), self._path.open("a", encoding="utf-8") as file:
        file.writelines(map(_line, rows))
        file.flush()
        os.fsync(file.fileno())  # A checkpoint must never be ahead of its metrics.
    self.count += len(rows)

  def close(self) -> None:
    """Merges the segments into the file, if the log is in a bucket."""
    if in_bucket(self._path):
      self._rewrite()

  def _drop_from_first_damaged_line(self) -> None:
    whole = sum(1 for _ in itertools.takewhile(_is_json, read_lines(self._path)))
    if whole == self.count:
      return
    copy(self._path, kept := self._path.parent / f"{self._path.name}.damaged")
    _log.warning(
      "%s is damaged in line %d. The work from there on is done again; %s keeps the old file.",
      *(self._path, whole + 1, kept.name),
    )
    with replacing(self._path) as scratch, scratch.open("wb") as file:
      file.writelines(itertools.islice(read_lines(self._path), whole))
    self.count = whole

  def _rewrite(self) -> None:
    if self._path.exists() or _segments(self._path):
      with replacing(self._path) as scratch, scratch.open("wb") as file:
        self.count = sum(bool(file.write(line)) for line in read_lines(self._path))
      remove(_segment_folder(self._path))


def _is_json(line: bytes) -> bool:
  try:
    return isinstance(json.loads(line), dict)
  except ValueError:
    return False


def _segment_folder(path: Path) -> Path:
  return path.parent / f"{path.name}.segments"


def _segments(path: Path) -> list[tuple[int, Path]]:
  parts = _segment_folder(path).glob("*")
  return sorted((int(part.name), part) for part in parts if part.name.isdecimal())


def _line(row: Row) -> str:
  """Returns `row` as a line of JSON. NaN and infinity, which JSON lacks, become null."""
  finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}
  return json.dumps(finite) + "\n"
