"""Per-step records, as JSON Lines and as TensorBoard events."""

import json
import math
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rl4reason.runtime.files import replacing

Row = Mapping[str, Any]


def read_rows(path: Path) -> list[dict[str, Any]]:
  """The rows of a log. A last line that a kill cut short is left out."""
  lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
  return [json.loads(line) for line in lines]


def write_rows(path: Path, rows: Iterable[Row]) -> None:
  with replacing(path) as scratch:
    scratch.write_text("".join(map(_line, rows)), encoding="utf-8")


def append_rows(path: Path, *rows: Row) -> None:
  with path.open("a", encoding="utf-8") as file:
    file.writelines(map(_line, rows))
    file.flush()
    os.fsync(file.fileno())  # A checkpoint must never be ahead of its metrics.


def keep_whole_lines(path: Path) -> int:
  """Drops a last line that a kill cut short, and counts the others."""
  count = size = 0
  if path.exists():
    with path.open("r+b") as file:
      for line in file:
        if line.endswith(b"\n"):
          count, size = count + 1, size + len(line)
      file.truncate(size)
  return count


class StepLog:
  """A JSON Lines file of rows with a `step`.

  Opening it forgets the steps after `resume_after`, since a resumed run takes those again.
  """

  def __init__(self, path: Path, resume_after: int) -> None:
    self._path = path
    write_rows(path, [row for row in read_rows(path) if row["step"] <= resume_after])

  def write(self, *rows: Row) -> None:
    append_rows(self._path, *rows)


class TensorBoardLog:
  """The numbers of rows as events. It starts afresh from `earlier` rows, so no step is doubled."""

  def __init__(self, folder: Path, earlier: Iterable[Row]) -> None:
    from tensorboardX import SummaryWriter

    shutil.rmtree(folder, ignore_errors=True)
    self._writer = SummaryWriter(str(folder), flush_secs=10)
    for row in earlier:
      self.write(row)

  def write(self, row: Row) -> None:
    for name, value in row.items():
      if name != "step" and isinstance(value, int | float) and math.isfinite(value):
        self._writer.add_scalar(name, value, row["step"])

  def close(self) -> None:
    self._writer.close()


def _line(row: Row) -> str:
  """JSON has no NaN or infinity, so those become null."""
  finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}
  return json.dumps(finite) + "\n"
