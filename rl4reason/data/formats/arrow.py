"""Parquet, and the Arrow files of Hugging Face's `save_to_disk`."""

from collections.abc import Iterator
from typing import Any

from rl4reason.data.formats import Row
from rl4reason.runtime.errors import UserError

MAGIC = (b"PAR1", b"\xff\xff\xff\xff", b"ARROW1")
_BATCH = 1024


def read_arrow_rows(file: Any, name: str) -> Iterator[Row]:
  """Yields each row with its origin, reading one batch at a time."""
  import pyarrow

  number = 0
  try:
    for batch in _batches(file):
      for start in range(0, len(batch), _BATCH):
        for row in batch.slice(start, _BATCH).to_pylist():
          number += 1
          yield f"{name}, row {number}", row
  except (pyarrow.ArrowException, OSError, UnicodeError) as error:
    raise UserError(f"{name} is damaged or cut short after row {number}: {error}") from None


def _batches(file: Any) -> Iterator[Any]:
  import pyarrow.ipc
  import pyarrow.parquet

  start = file.peek(6)
  if start.startswith(b"PAR1"):
    yield from pyarrow.parquet.ParquetFile(file).iter_batches(_BATCH)
  elif start.startswith(b"ARROW1"):
    reader = pyarrow.ipc.open_file(file)
    yield from map(reader.get_batch, range(reader.num_record_batches))
  else:
    yield from pyarrow.ipc.open_stream(file)
