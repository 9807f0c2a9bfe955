"""Reads TFRecords: an 8-byte length, its checksum, the payload, and its checksum."""

from collections.abc import Iterator
from pathlib import Path

from rl4reason.runtime.errors import UserError


def record_offsets(path: Path) -> Iterator[int]:
  """Yields the byte offset of each record in a file, without reading the payloads."""
  offset, end = 0, path.stat().st_size
  with path.open("rb") as file:
    while offset < end:
      yield offset
      file.seek(offset)
      offset += int.from_bytes(file.read(8), "little") + 16


def read_record(path: Path, offset: int) -> bytes:
  """Returns the payload of the record at `offset`, or raises a `UserError` if it is damaged.

  Some writers do not fill in the checksums, so the payload's is checked only if the length's is
  valid.
  """
  with path.open("rb") as file:
    file.seek(offset)
    size = int.from_bytes((header := file.read(12))[:8], "little")
    if offset + size + 16 <= path.stat().st_size:
      record = file.read(size + 4)
      if _is_intact(record) or not _is_intact(header):
        return record[:size]
  raise UserError(f"{path} is damaged or cut short at byte {offset}.")


def _is_intact(data: bytes) -> bool:
  return data[-4:] == _checksum(data[:-4])


def _checksum(data: bytes) -> bytes:
  """Returns the masked CRC-32C that the format specifies."""
  import google_crc32c

  crc = google_crc32c.value(data)
  return (((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32).to_bytes(4, "little")
