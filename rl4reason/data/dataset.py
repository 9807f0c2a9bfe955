"""A data set: where its rows are, which of them to take, and how to read them."""

import dataclasses
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal

from rl4reason.data import order
from rl4reason.data.example import Example
from rl4reason.data.fields import FieldNames
from rl4reason.data.files import is_remote, open_splits
from rl4reason.data.filters import Condition
from rl4reason.data.formats import Row
from rl4reason.data.reader import Entry, ExampleReader
from rl4reason.runtime.errors import UserError, abridge, suggest
from rl4reason.runtime.settings import Count, Positive, Seed

_log = logging.getLogger(__name__)


@dataclasses.dataclass(slots=True)
class Dataset(FieldNames):
  """Names a data set, and says which of its rows to take and how to read them."""

  path: str | os.PathLike[str]  # A file, a folder, "tfds:NAME", "hf:NAME", or a built-in set.
  _: dataclasses.KW_ONLY
  split: str | None = None
  where: Sequence[str] | str = ()  # Conditions that must all hold, such as "level=3-5".
  shuffle: Seed | None = None  # Seeds an order; None keeps the file's.
  limit: Count | None = None  # Takes the first so many, after any shuffle.
  # Makes a new task of those taken.
  rewrite: Literal["base7", "joined", "programs", "answer_only"] | None = None
  weight: Positive | None = None  # Its share of a mix.

  @classmethod
  def named(cls, path: str) -> "Dataset":
    return cls(path)


def read_entries(dataset: Dataset, *, keep_unanswered: bool = False) -> Iterator[Entry]:
  """Yields every row of the chosen splits. Several splits are told apart by `data_source`."""
  name = os.fspath(dataset.path)
  path = Path(name).expanduser()
  chosen = _choose(open_splits(name if is_remote(name) else path, dataset), dataset)
  folder = path if path.is_dir() else path.parent
  for split, rows in chosen.items():
    named = rows if len(chosen) == 1 else ((x, {"data_source": split} | row) for x, row in rows)
    yield from entries_of(named, dataset, folder, keep_unanswered=keep_unanswered)


def entries_of(
  rows: Iterable[Row], names: FieldNames, folder: Path, *, keep_unanswered: bool
) -> Iterator[Entry]:
  """Yields the rows' examples, and logs any that it leaves out.

  Where most rows state an answer, one that states none and has no field for one is left out, unless
  `keep_unanswered`.
  """
  reader, count, shown = ExampleReader(rows, names, folder), 0, list[str]()
  drops = reader.has_answers and not keep_unanswered and names.answer_field != ""
  try:
    for example, row in reader:
      if drops and not example.answer and not reader.has_answer_field(row):
        count, shown = count + 1, [*shown, str(example)][:3]
      else:
        yield example, row
  finally:  # A limit may end the reading early.
    if count:
      _log.warning("%d row(s) have no answer, and are left out: %s.", count, ", ".join(shown))


def select(entries: Iterable[Entry], dataset: Dataset) -> Iterator[Example]:
  """Yields the examples that `where`, `shuffle` and `limit` pick, and logs what is left out."""
  examples: Iterable[Example] = _filtered(entries, dataset)
  if dataset.shuffle is not None:
    listed = list(examples)
    examples = (listed[i] for i in order.draw(len(listed), dataset.shuffle, 0, len(listed)))
  for number, example in enumerate(examples, 1):
    yield example
    if number == dataset.limit:
      return


def _choose(splits: dict[str, Iterable[Row]], dataset: Dataset) -> dict[str, Iterable[Row]]:
  if dataset.split is not None:
    if dataset.split not in splits:
      choices = "" if "" in splits else f" {suggest(dataset.split, splits)}"
      raise UserError(f"{dataset.path} has no split '{dataset.split}'.{choices}")
    return {dataset.split: splits[dataset.split]}
  if len(splits) > 1 and any("train" in split.lower() for split in splits):
    raise UserError(
      f"{dataset.path} has the splits {abridge(splits, 10)}, which should not be mixed. "
      "Choose one with split, or give its own path."
    )
  return splits


def _filtered(entries: Iterable[Entry], dataset: Dataset) -> Iterator[Example]:
  texts = [dataset.where] if isinstance(dataset.where, str) else dataset.where
  conditions = [Condition.parse(text) for text in texts]
  unseen = {condition.field for condition in conditions}
  read = kept = 0
  for example, row in entries:
    read += 1
    if conditions:
      values = [condition.value_in(example, row) for condition in conditions]
      unseen -= {c.field for c, x in zip(conditions, values, strict=True) if x is not None}
      if not all(map(Condition.holds, conditions, values)):
        continue
    kept += 1
    yield example
  if not read:
    raise UserError(f"{dataset.path} holds no examples.")
  if unseen:
    raise UserError(
      f"{dataset.path} has no field '{min(unseen)}' to filter by. It has {abridge(row, 12)}."
    )
  if not kept:
    raise UserError(f"None of the {read} rows of {dataset.path} has {' and '.join(texts)}.")
  if conditions:
    _log.info("%s: %d of %d rows have %s.", dataset.path, kept, read, " and ".join(texts))
