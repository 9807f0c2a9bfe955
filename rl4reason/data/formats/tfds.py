"""TensorFlow Datasets, by name or prepared folder, without TensorFlow."""

import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rl4reason.data.formats import Row
from rl4reason.runtime.errors import UserError

PREFIX = "tfds:"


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


def prepared_folder(folder: Path) -> Path | None:
  """Returns `folder` if it holds a prepared data set, or else its newest version's, or None."""
  if (folder / "features.json").is_file():
    return folder
  versions = [path.parent for path in folder.glob("[0-9]*.[0-9]*.[0-9]*/features.json")]
  return max(versions, key=lambda path: [n.zfill(9) for n in path.name.split(".")], default=None)


def offline_tfds() -> Any:
  """Imports TensorFlow Datasets with its lookups in Google Cloud turned off."""
  try:
    import tensorflow_datasets as tfds
  except ModuleNotFoundError as error:
    raise UserError(
      "This data needs TensorFlow Datasets, which comes with rl4reason on Python 3.11 to 3.14. "
      "Use one of those, or run: pip install tensorflow-datasets"
    ) from error

  # TFDS would otherwise look every data set up in a Google Cloud bucket, seeking credentials first.
  importlib.import_module("tensorflow_datasets.core.utils.gcs_utils")._is_gcs_disabled = True  # type: ignore[attr-defined]
  return tfds


def open_builder(source: str | Path) -> Any:
  """Opens a prepared folder, or a name under TFDS_DATA_DIR, which is prepared if it is missing."""
  tfds = offline_tfds()
  try:
    if isinstance(source, Path):
      return tfds.builder_from_directory(source)
    return _by_name(tfds, source.removeprefix(PREFIX))
  except Exception as error:  # Builders raise whatever their downloads and parsers do.
    cause = str(error).strip().partition("\n")[0]
    raise UserError(f"Cannot open {source} with TensorFlow Datasets: {cause}") from error


def open_splits(source: str | Path) -> dict[str, Iterator[Row]]:
  """Returns the rows of each split, which are read on demand."""
  builder = open_builder(source)
  return {split: _rows(builder, split, f"{source}/{split}") for split in builder.info.splits}


def _by_name(tfds: Any, name: str) -> Any:
  home = Path(os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")).expanduser()
  if folder := prepared_folder(home / name.replace(":", "/")):
    return tfds.builder_from_directory(folder)
  # Without TensorFlow, TFDS registers its older builders only once their modules are imported.
  module = f"tensorflow_datasets.text.{name.replace(':', '/').partition('/')[0]}"
  if importlib.util.find_spec(module):
    importlib.import_module(module)
  builder = tfds.builder(name, data_dir=home, file_format="array_record")
  builder.download_and_prepare()
  return builder


def _rows(builder: Any, split: str, name: str) -> Iterator[Row]:
  if getattr(builder.info.file_format, "value", "tfrecord") == "tfrecord":
    paths = map(Path, builder.info.splits[split].filepaths)
    records = (read_record(path, offset) for path in paths for offset in record_offsets(path))
    rows = map(builder.info.features.deserialize_example_np, records)
  else:
    rows = builder.as_data_source(split=split)
  for number, row in enumerate(rows, 1):
    yield f"{name}, row {number}", _plain(row)


def _plain(value: Any) -> Any:
  """Converts a value to Python's types, as other formats give. Images and tensors stay arrays."""
  if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.ndim <= 1):
    # By way of text, the float32 0.1 stays 0.1.
    value = (value.astype(str).astype(float) if value.dtype.kind == "f" else value).tolist()
  if isinstance(value, dict):
    return {key: _plain(item) for key, item in value.items()}
  if isinstance(value, list):
    return [_plain(item) for item in value]
  try:
    return value.decode() if isinstance(value, bytes) else value
  except UnicodeError:
    return value
