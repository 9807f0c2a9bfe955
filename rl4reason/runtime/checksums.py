"""Sizes and CRC-32C checksums of a folder's files, to notice damage and to tell weights apart."""

import base64
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c

from rl4reason.runtime.files import in_bucket

_CHUNK_BYTES = 2**22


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
  """Returns the CRC-32C of one file, in hexadecimal."""
  crc = 0
  with path.open("rb") as file:
    while chunk := file.read(_CHUNK_BYTES):
      crc = google_crc32c.extend(crc, chunk)
  return f"{crc:08x}"


def find_damage(folder: Path, expected: Listing) -> str | None:
  """Describes the first file under `folder` that is not as `expected`, or returns None."""
  found = list_files(folder)
  for name, size in expected.sizes.items():
    if name not in found.sizes:
      return f"{name} is missing"
    if found.sizes[name] != size:
      return f"{name} has {found.sizes[name]:,} of its {size:,} bytes"
    if expected.checksums.get(name, found.checksums[name]) != found.checksums[name]:
      return f"{name} does not match its checksum"
  return None
