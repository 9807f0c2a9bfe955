"""Parquet, and the Arrow files of Hugging Face's `save_to_disk`."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rl4reason.data.formats import Row
from rl4reason.runtime.errors import UserError

MAGIC = (b"PAR1", b"\xff\xff\xff\xff", b"ARROW1")
_BATCH = 1024
_ARGUMENTS = ("arguments", "parameters")


def read_arrow_rows(file: Any, name: str) -> Iterator[Row]:
  """Yields each row with its origin, reading one batch at a time."""
  import pyarrow

  number = 0
  try:
    for batch in _batches(file):
      mend = mending(batch.schema)
      for start in range(0, len(batch), _BATCH):
        for row in batch.slice(start, _BATCH).to_pylist():
          number += 1
          yield f"{name}, row {number}", mend(row) if mend else row
  except (pyarrow.ArrowException, OSError, UnicodeError) as error:
    raise UserError(f"{name} is damaged or cut short after row {number}: {error}") from None


def mending(schema: Any) -> Callable[[Any], Any] | None:
  """Returns a function that undoes what Arrow's types do to a row, or None if they do nothing.

  Arrow widens the float32 0.1 to 0.10000000149011612. It also gives all tool calls one struct, so
  that each has the other tools' arguments as nulls.
  """
  import pyarrow

  return _mending(pyarrow.struct(schema), drops_nulls=False)


def _mending(kind: Any, *, drops_nulls: bool) -> Callable[[Any], Any] | None:
  from pyarrow import types

  if types.is_floating(kind) and kind.bit_width < 64:
    narrow = np.dtype(f"float{kind.bit_width}").type
    return lambda x: x and float(str(narrow(x)))
  if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
    item = _mending(kind.value_type, drops_nulls=drops_nulls)
    return item and (lambda x: x and list(map(item, x)))
  if not types.is_struct(kind):
    return None
  is_call = kind.get_field_index("name") >= 0
  fields = {
    x.name: mend
    for x in kind
    if (mend := _mending(x.type, drops_nulls=drops_nulls or (is_call and x.name in _ARGUMENTS)))
  }

  def mend_struct(value: Any) -> Any:
    if not isinstance(value, dict):
      return value
    value |= {name: mend(value[name]) for name, mend in fields.items()}
    return {name: x for name, x in value.items() if x is not None} if drops_nulls else value

  return mend_struct if fields or drops_nulls else None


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
