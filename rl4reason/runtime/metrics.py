"""Per-step records, as JSON Lines and as TensorBoard events."""

import json
import math
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rl4reason.runtime.files import copy, in_bucket, remove, replacing

Row = Mapping[str, Any]


def read_lines(path: Path) -> Iterator[bytes]:
  """The lines of a log, with its segments. A last line that a kill cut short is left out."""
  count = 0
  for first, part in [(0, path), *_segments(path)]:
    # A segment that starts elsewhere was joined to the file just before a kill.
    if first == count and part.exists():
      with part.open("rb") as file:
        for line in file:
          if line.endswith(b"\n"):
            count += 1
            yield line


def read_rows(path: Path) -> list[dict[str, Any]]:
  return list(map(json.loads, read_lines(path)))


def write_rows(path: Path, rows: Iterable[Row]) -> None:
  with replacing(path) as scratch:
    scratch.write_text("".join(map(_line, rows)), encoding="utf-8")


class Log:
  """A JSON Lines file that grows.

  A bucket cannot append, so there each write is a segment, named for its first line's number.
  Opening or closing the log joins those to the file.
  """

  def __init__(self, path: Path, last_step: int | None = None) -> None:
    """Forgets the rows after `last_step`, since a resumed run takes those again."""
    self._path, self.count = path, 0
    if in_bucket(path) or path.exists():
      self._rewrite()
    if last_step is not None:
      rows = [row for row in read_rows(path) if row["step"] <= last_step]
      write_rows(path, rows)
      self.count = len(rows)

  def write(self, *rows: Row) -> None:
    if in_bucket(self._path):
      write_rows(_segment_folder(self._path) / f"{self.count:09}", rows)
    else:
      with self._path.open("a", encoding="utf-8") as file:
        file.writelines(map(_line, rows))
        file.flush()
        os.fsync(file.fileno())  # A checkpoint must never be ahead of its metrics.
    self.count += len(rows)

  def close(self) -> None:
    if in_bucket(self._path):
      self._rewrite()

  def _rewrite(self) -> None:
    if self._path.exists() or _segments(self._path):
      with replacing(self._path) as scratch, scratch.open("wb") as file:
        self.count = sum(bool(file.write(line)) for line in read_lines(self._path))
      remove(_segment_folder(self._path))


class TensorBoardLog:
  """The numbers of rows as events. It starts afresh from `earlier` rows, so no step is doubled."""

  def __init__(self, folder: Path, earlier: Iterable[Row]) -> None:
    from tensorboardX import SummaryWriter

    remove(folder)
    self._folder = folder
    self._local = Path(tempfile.mkdtemp()) if in_bucket(folder) else folder
    self._writer = SummaryWriter(str(self._local), flush_secs=10)
    for row in earlier:
      self.write(row)

  def write(self, row: Row) -> None:
    for name, value in row.items():
      if name != "step" and isinstance(value, int | float) and math.isfinite(value):
        self._writer.add_scalar(name, value, row["step"])

  def publish(self) -> None:
    """Events reach a bucket only now."""
    if in_bucket(self._folder):
      self._writer.flush()
      copy(self._local, self._folder)

  def close(self) -> None:
    self._writer.close()
    if in_bucket(self._folder):
      copy(self._local, self._folder)
      remove(self._local)


def _segment_folder(path: Path) -> Path:
  return path.parent / f"{path.name}.segments"


def _segments(path: Path) -> list[tuple[int, Path]]:
  parts = _segment_folder(path).glob("*")
  return sorted((int(part.name), part) for part in parts if part.name.isdecimal())


def _line(row: Row) -> str:
  """JSON has no NaN or infinity, so those become null."""
  finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}
  return json.dumps(finite) + "\n"
