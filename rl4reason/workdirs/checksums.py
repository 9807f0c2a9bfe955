"""Sizes and checksums of a folder's files, to notice damage and to tell weights apart.

A local file gets zlib's CRC-32, marked by a prefix. A file in a bucket gets the CRC-32C that Cloud
Storage already holds. Either can be checked anywhere, so a workdir may move between the two.
"""

import base64
import os
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rl4reason.runtime.files import in_bucket

_CHUNK_BYTES = 2**22
_ZLIB = "crc32:"


class Listing(NamedTuple):
  """The size in bytes and the checksum of each file in a folder, by its relative path."""

  sizes: Mapping[str, int]
  checksums: Mapping[str, str]


def list_files(folder: Path) -> Listing:
  """Returns the sizes and checksums of all the files under `folder`.

  Local files are read in full. In a bucket, the checksums come from the objects' metadata.
  """
  if not in_bucket(folder):
    paths = {x.relative_to(folder).as_posix(): x for x in sorted(folder.rglob("*")) if x.is_file()}
    sizes = {name: path.stat().st_size for name, path in paths.items()}
    return Listing(sizes, {name: checksum(path) for name, path in paths.items()})
  import fsspec

  root = os.fspath(folder).removeprefix("gs://")
  found: dict[str, Any] = fsspec.filesystem("gs").find(root, detail=True)
  files = {name.removeprefix(f"{root}/"): x for name, x in found.items() if not name.endswith("/")}
  return Listing(
    {name: x["size"] for name, x in files.items()},
    {name: base64.b64decode(x["crc32c"]).hex() for name, x in files.items()},
  )


def checksum(path: Path) -> str:
  """Returns the CRC-32 of one file, as text."""
  return _ZLIB + _crc(path, lambda crc, chunk: zlib.crc32(chunk, crc))


def _crc32c(path: Path) -> str:
  import google_crc32c

  return _crc(path, google_crc32c.extend)


def _crc(path: Path, extend: Callable[[int, bytes], int]) -> str:
  crc = 0
  with path.open("rb") as file:
    while chunk := file.read(_CHUNK_BYTES):
      crc = extend(crc, chunk)
  return f"{crc:08x}"


def find_damage(folder: Path, expected: Listing) -> str | None:
  """Describes the first file under `folder` that is not as `expected`, or returns None."""
  found = list_files(folder)
  for name, size in expected.sizes.items():
    if name not in found.sizes:
      return f"{name} is missing"
    if found.sizes[name] != size:
      return f"{name} has {found.sizes[name]:,} of its {size:,} bytes"
    actual = found.checksums[name]
    wanted = expected.checksums.get(name, actual)
    if wanted.startswith(_ZLIB) != actual.startswith(_ZLIB):
      actual = (checksum if wanted.startswith(_ZLIB) else _crc32c)(folder / name)
    if actual != wanted:
      return f"{name} does not match its checksum"
  return None
