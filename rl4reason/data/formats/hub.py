"""Data sets of the Hugging Face Hub, and `datasets.Dataset` objects."""

from collections.abc import Iterable, Iterator
from typing import Any, Protocol, runtime_checkable

from rl4reason.data.formats import Row
from rl4reason.data.formats.arrow import mending
from rl4reason.runtime.errors import UserError

PREFIX = "hf:"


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
