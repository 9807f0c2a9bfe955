"""File access that leaves nothing half written, whenever the process dies."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rl4reason.runtime.errors import UserError

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
  """Yields a scratch path; the file or folder made there becomes `path` in one step."""
  scratch = path.with_name(f".{path.name}.partial")
  _remove(scratch)
  try:
    yield scratch
    os.replace(scratch, path)
  finally:
    _remove(scratch)


def write_json(path: Path, value: Any) -> None:
  with replacing(path) as scratch:
    scratch.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
  """The JSON object in a file, in any Unicode encoding."""
  try:
    value = json.loads(path.read_bytes())
  except FileNotFoundError:
    raise UserError(f"{path} does not exist.") from None
  except (ValueError, RecursionError) as error:
    raise UserError(f"{path} is not valid JSON: {error}.") from None
  if not isinstance(value, dict):
    raise UserError(f"{path} must hold a JSON object.")
  return value


def _remove(path: Path) -> None:
  if path.is_dir():
    shutil.rmtree(path)
  else:
    path.unlink(missing_ok=True)
