"""File access that leaves nothing half written, whenever the process dies.

A path may be in a Cloud Storage bucket, which has whole objects but no folders, renames or appends.
"""

import contextlib
import errno
import importlib.util
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn, cast

from rl4reason.runtime.errors import UserError

PathLike = str | os.PathLike[str]
FULL = (errno.ENOSPC, errno.EDQUOT)
_FILLING = ".partial"


def as_path(path: PathLike) -> Path:
  """Returns a local path with ~ expanded, or a gs:// path that has the same methods."""
  if "://" not in (text := os.fspath(path)):
    return Path(text).expanduser()
  if not text.startswith("gs://") or not text.removeprefix("gs://").strip("/"):
    raise UserError(f"Cannot use {text}. Give a local folder, or gs://BUCKET/FOLDER.")
  if not importlib.util.find_spec("gcsfs"):
    raise UserError(f"{text} needs the package gcsfs. Run: pip install 'rl4reason[gcs]'")
  import fsspec
  from etils import epath

  # A cached listing would go stale, since other hosts and Orbax also write to the bucket.
  fsspec.config.conf.setdefault("gs", {}).setdefault("use_listings_cache", False)
  return cast(Path, epath.Path(text))


def absolute(path: PathLike) -> Path:
  """Returns `as_path(path)` made absolute, with symbolic links resolved."""
  found = as_path(path)
  return found if in_bucket(found) else found.resolve()


def in_bucket(path: Path) -> bool:
  """Returns whether `path` is in Cloud Storage."""
  return os.fspath(path).startswith("gs://")


def size_of(path: Path) -> int:
  """Returns the length of a file in bytes."""
  return cast(Any, path).stat().length if in_bucket(path) else path.stat().st_size


def make_folder(path: Path) -> None:
  """Creates a local folder and its parents. A bucket needs no folders."""
  if not in_bucket(path):  # In Cloud Storage, mkdir would create a mistyped bucket.
    path.mkdir(parents=True, exist_ok=True)


def remove(path: Path) -> None:
  """Deletes a file or a folder, if there is one."""
  if not path.is_dir():
    path.unlink(missing_ok=True)
  elif in_bucket(path):
    cast(Any, path).rmtree()
  else:
    shutil.rmtree(path)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
  """Turns any error about a full disk in the block into an `OSError` that names `path`.

  It goes by the error's message, since libraries written in Rust or C++ give no errno.
  """
  try:
    yield
  except Exception as error:
    for code in FULL:
      if os.strerror(code) in str(error):
        raise OSError(code, os.strerror(code), os.fspath(path)) from error
    raise


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
  """Yields a local scratch path, and then moves the file or folder made there to `path`.

  The move is atomic, except that in a bucket a folder appears one file at a time.
  """
  if in_bucket(path):
    with tempfile.TemporaryDirectory() as folder:
      yield Path(folder, path.name)
      copy(Path(folder, path.name), path)
    return
  scratch = path.with_name(f".{path.name}.partial")
  remove(scratch)
  try:
    with writing(path):
      yield scratch
    os.replace(scratch, path)
  finally:
    remove(scratch)


def is_empty(folder: Path) -> bool:
  """Returns whether a folder holds nothing but what a new disk or a killed `filling` leaves."""
  return all(x.name in ("lost+found", _FILLING) for x in folder.iterdir())


@contextlib.contextmanager
def filling(folder: Path) -> Iterator[Path]:
  """Is `replacing` for a folder that is new or empty. One that exists, such as a mount, stays.

  Its files then appear one by one, and any config comes last.
  """
  if in_bucket(folder) or not folder.exists():
    with replacing(folder) as scratch:
      yield scratch
    return
  remove(scratch := folder / _FILLING)
  try:
    with writing(folder):
      yield scratch
    for made in sorted(scratch.iterdir(), key=lambda x: x.name.endswith("config.json")):
      os.replace(made, folder / made.name)
  finally:
    remove(scratch)


@contextlib.contextmanager
def local(path: Path) -> Iterator[Path]:
  """Yields `path` if it is local, or else a temporary local copy of it."""
  if not in_bucket(path):
    yield path
    return
  with tempfile.TemporaryDirectory() as folder:
    copy(path, Path(folder, path.name))
    yield Path(folder, path.name)


def copy(source: Path, target: Path) -> None:
  """Copies a file or a folder, to or from a bucket."""
  if source.is_dir():
    make_folder(target)
    for child in source.iterdir():
      copy(child, target / child.name)
  else:
    with writing(target), source.open("rb") as old, target.open("wb") as new:
      shutil.copyfileobj(old, new, 2**24)


def create_exclusively(path: Path, data: bytes) -> bool:
  """Creates an object in a bucket unless it exists, and returns whether it did.

  The check is atomic, so only one of several racing processes succeeds.
  """
  import fsspec

  try:
    fsspec.filesystem("gs").pipe_file(os.fspath(path), data, mode="create")
  except FileExistsError:
    return False
  return True


def write_bytes(path: Path, content: bytes) -> None:
  """Writes a file atomically."""
  with replacing(path) as scratch, scratch.open("wb") as file:
    file.write(content)
    file.flush()
    os.fsync(file.fileno())  # Otherwise a power cut could leave an empty file at `path`.


def write_json(path: Path, value: Any) -> None:
  """Writes `value` as a JSON file, atomically."""
  write_bytes(path, (json.dumps(value, indent=2) + "\n").encode())


def read_json(path: Path, **options: Any) -> dict[str, Any]:
  """Reads the JSON object in a UTF-8, -16 or -32 file. `options` go to `json.loads`."""
  try:
    value = json.loads(path.read_bytes(), **options)
  except FileNotFoundError:
    raise UserError(f"{path} does not exist.") from None
  except (ValueError, RecursionError) as error:
    raise UserError(f"{path} is not valid JSON: {error}.") from None
  if not isinstance(value, dict):
    raise UserError(f"{path} must hold a JSON object.")
  return value


def read_stored(path: Path) -> dict[str, Any]:
  """Reads a JSON file that a run wrote. Looking up a key that it lacks raises a `UserError`."""

  class Stored(dict[str, Any]):
    def __missing__(self, key: str) -> NoReturn:
      raise UserError(f"{path} is damaged: it lacks the key '{key}'. Restore the file.")

  return read_json(path, object_hook=Stored)
