"""File access that leaves nothing half written, whenever the process dies.

A path may be in a Cloud Storage bucket, which has whole objects but no folders, renames or appends.
"""

import contextlib
import errno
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


def as_path(path: PathLike) -> Path:
  """A local path with ~ expanded, or a gs:// one with the same methods."""
  if "://" not in (text := os.fspath(path)):
    return Path(text).expanduser()
  if not text.startswith("gs://") or not text.removeprefix("gs://").strip("/"):
    raise UserError(f"Cannot use {text}. Give a local folder, or gs://BUCKET/FOLDER.")
  import fsspec
  from etils import epath

  # Other hosts, and Orbax, change what a cached listing would show.
  fsspec.config.conf.setdefault("gs", {}).setdefault("use_listings_cache", False)
  return cast(Path, epath.Path(text))


def absolute(path: PathLike) -> Path:
  """`as_path`, from the root and without links."""
  found = as_path(path)
  return found if in_bucket(found) else found.resolve()


def in_bucket(path: Path) -> bool:
  return os.fspath(path).startswith("gs://")


def make_folder(path: Path) -> None:
  if not in_bucket(path):  # There, this would create the bucket if its name were mistyped.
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
  """Makes a full disk an `OSError` that names `path`. Libraries in Rust and C++ give only text."""
  try:
    yield
  except Exception as error:
    for code in FULL:
      if os.strerror(code) in str(error):
        raise OSError(code, os.strerror(code), os.fspath(path)) from error
    raise


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
  """Yields a local scratch path; the file or folder made there becomes `path` in one step.

  In a bucket, a folder appears a file at a time.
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


@contextlib.contextmanager
def local(path: Path) -> Iterator[Path]:
  """`path` itself, or a temporary copy of what a bucket holds there."""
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
    with source.open("rb") as old, target.open("wb") as new:
      shutil.copyfileobj(old, new, 2**24)


def create_exclusively(path: Path, data: bytes) -> bool:
  """Writes an object of a bucket, unless it exists. The store decides between rivals."""
  import fsspec

  try:
    fsspec.filesystem("gs").pipe_file(os.fspath(path), data, mode="create")
  except FileExistsError:
    return False
  return True


def write_bytes(path: Path, content: bytes) -> None:
  with replacing(path) as scratch, scratch.open("wb") as file:
    file.write(content)
    file.flush()
    os.fsync(file.fileno())  # Or a power cut could leave an empty file under the name.


def write_json(path: Path, value: Any) -> None:
  write_bytes(path, (json.dumps(value, indent=2) + "\n").encode())


def read_json(path: Path, **options: Any) -> dict[str, Any]:
  """The JSON object in a file, in any Unicode encoding. `options` go to `json.loads`."""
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
