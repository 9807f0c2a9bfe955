"""TFRecords: an 8-byte length, a 4-byte checksum, the payload, and another checksum."""

from collections.abc import Iterator
from pathlib import Path

import google_crc32c

from rl4reason.runtime.errors import UserError


def framed(payload: bytes) -> bytes:
  length = len(payload).to_bytes(8, "little")
  return length + _checksum(length) + payload + _checksum(payload)


def record_offsets(path: Path) -> Iterator[int]:
  offset, end = 0, path.stat().st_size
  with path.open("rb") as file:
    while offset < end:
      yield offset
      file.seek(offset)
      offset += int.from_bytes(file.read(8), "little") + 16


def read_record(path: Path, offset: int) -> bytes:
  """Some writers leave the checksums out. The payload's counts where the length's is right."""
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
  crc = google_crc32c.value(data)
  return (((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32).to_bytes(4, "little")
