"""A data set: where its rows are, which of them to take, and how to read them."""

import dataclasses
import functools
import logging
import operator
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from rl4reason.data.example import Example, label_key
from rl4reason.data.fields import FieldNames, look_up, plain_name
from rl4reason.data.files import is_remote, open_splits
from rl4reason.data.formats import Row
from rl4reason.data.reader import Entry, ExampleReader
from rl4reason.data.values import as_text, read_level
from rl4reason.runtime.errors import UserError, abridge, suggest
from rl4reason.runtime.settings import Count, Positive, Seed

_CONDITION = re.compile(r"([^=!<>]+)(!=|<=|>=|==?|<|>)(.+)")
_RANGE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:-|\.\.)\s*(\d+(?:\.\d+)?)")
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}

_log = logging.getLogger(__name__)


def draw(size: int, seed: int, position: int, count: int) -> list[int]:
  """Returns `count` indices from `position` on, in endless shuffled epochs over `size` examples.

  The position is the only state, so a resumed run neither repeats nor skips an example.
  """
  places = (divmod(i, size) for i in range(position, position + count))
  return [int(_epoch(size, seed, epoch)[offset]) for epoch, offset in places]


@functools.lru_cache(maxsize=2)
def _epoch(size: int, seed: int, epoch: int) -> np.ndarray:
  # RandomState's streams are frozen across NumPy releases; Generator's are not.
  return np.random.RandomState([seed, epoch]).permutation(size)


@dataclasses.dataclass(frozen=True)
class Condition:
  """A test of one field against a list of values or ranges."""

  field: str
  relation: str
  values: tuple[Any, ...]  # Numbers, (low, high) ranges, and text in lower case.

  @classmethod
  def parse(cls, text: str) -> "Condition":
    if not (match := _CONDITION.fullmatch(text)):
      raise UserError(
        f"'{text}' is no condition. Write FIELD=A,B or FIELD!=A,B or level=3-5 or level>=3."
      )
    values = tuple(
      tuple(map(float, span.groups())) if (span := _RANGE.fullmatch(x.strip())) else _comparable(x)
      for x in match[3].split(",")
    )
    if match[2] in _ORDERS and (len(values) > 1 or not isinstance(values[0], int | float)):
      raise UserError(f"In '{text}', {match[2]} needs one number.")
    return cls(plain_name(match[1]), match[2], values)

  def value_in(self, example: Example, row: dict[str, Any]) -> Any:
    """Returns the field's value in the row, or else in the example that was read from it."""
    value = look_up(row, self.field)
    if value is None and self.field in ("question", "answer", "level", "subject"):
      value = getattr(example, self.field)
    return None if isinstance(value, dict | list) else _comparable(value)

  def holds(self, value: Any) -> bool:
    is_number = isinstance(value, int | float)
    if self.relation in _ORDERS:
      return is_number and _ORDERS[self.relation](value, self.values[0])
    among = any(
      is_number and x[0] <= value <= x[1] if isinstance(x, tuple) else x == value
      for x in self.values
    )
    return among != (self.relation == "!=")


def _comparable(value: Any) -> Any:
  return read_level(label_key(as_text(value)))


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
    examples = (listed[i] for i in draw(len(listed), dataset.shuffle, 0, len(listed)))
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
