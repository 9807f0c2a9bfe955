"""Parquet and Arrow files, and the data sets of Hugging Face's hub and `datasets` library."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, runtime_checkable

import numpy as np

from rl4reason.data.formats import Row
from rl4reason.runtime.errors import UserError

MAGIC = (b"PAR1", b"\xff\xff\xff\xff", b"ARROW1")
_BATCH = 1024
_ARGUMENTS = ("arguments", "parameters")

PREFIX = "hf:"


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


@runtime_checkable
class HuggingFaceDataset(Protocol):
  """What a `datasets.Dataset` is recognised by, so that the package need not be imported."""

  @property
  def column_names(self) -> Any:
    """The names of the columns. A `DatasetDict` has them by split."""

  def with_format(self, type: Any = None) -> Any:
    """Returns a copy whose rows hold other types. None gives Python's own."""


def open_splits(name: str) -> dict[str, Iterable[Row]]:
  """Returns the rows of each split of "hf:OWNER/NAME" or "hf:OWNER/NAME:CONFIG"."""
  try:
    import datasets
  except ImportError:
    raise UserError(f"{name} needs a package. Run: pip install 'rl4reason[datasets]'") from None
  datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # It would report each use to a server.
  path, _, config = name.removeprefix(PREFIX).partition(":")
  try:
    splits = datasets.load_dataset(path, config or None)
  except Exception as error:  # The hub, the network and each format have errors of their own.
    raise UserError(
      f"Cannot load {name}: {str(error).strip()[:400]} "
      "A data set with several configs is written hf:OWNER/NAME:CONFIG."
    ) from error
  return {split: rows_of(rows, f"{name}/{split}") for split, rows in splits.items()}


def rows_of(dataset: HuggingFaceDataset, name: str) -> Iterator[Row]:
  """Yields a data set's rows. Images stay encoded, so that they take little memory."""
  if isinstance(dataset.column_names, dict):
    splits = ", ".join(dataset.column_names)
    raise UserError(f"This data set has the splits {splits}. Give one, such as dataset['train'].")
  plain = dataset.with_format(None)
  for column, feature in (plain.features or {}).items():
    if type(feature).__name__ == "Image":
      plain = plain.cast_column(column, type(feature)(decode=False))
  mend = mending(plain.features.arrow_schema) if plain.features else None
  for number, row in enumerate(plain, 1):
    yield f"{name}, row {number}", mend(row) if mend else row
