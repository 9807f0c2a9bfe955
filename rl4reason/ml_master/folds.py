"""One run of a script: what it sees, and how its submission is scored."""

import dataclasses
import math
import re
from pathlib import Path
from typing import Protocol

import numpy as np

from rl4reason.ml_master import tables
from rl4reason.ml_master.metrics import Metric
from rl4reason.ml_master.tables import Invalid, Table

_PRINTED = re.compile(r"(?i)validation score:\s*([-+]?[\d.]+(?:e[-+]?\d+)?)")
_PARTS = 5
_ENOUGH_ROWS = 500  # With fewer to validate on, a search mostly finds luck.


class Fold(Protocol):
  @property
  def inputs(self) -> dict[str, Path]:
    """What the script finds under ./input."""
    ...

  def judge(self, submission: bytes, output: str) -> tuple[float, bytes]:
    """The validation score, and the submission as it is handed in. Raises `Invalid`."""
    ...


@dataclasses.dataclass(frozen=True)
class Whole:
  """The task's own files. The script says how well it did."""

  inputs: dict[str, Path]
  sample: Table

  def judge(self, submission: bytes, output: str) -> tuple[float, bytes]:
    final, printed = self.final(submission), tables.numbers(np.array(_PRINTED.findall(output)[-1:]))
    if printed is None or not len(printed):
      raise Invalid("came without a line `Validation score: X` in the output")
    return float(printed[0]), final

  def final(self, submission: bytes) -> bytes:
    return tables.written(tables.conformed(tables.parse(submission), self.sample))


@dataclasses.dataclass(frozen=True)
class HeldOut:
  """Some training rows stand at the end of test.csv, and we keep their labels."""

  inputs: dict[str, Path]
  sample: Table
  truths: Table
  metric: Metric

  def judge(self, submission: bytes, output: str) -> tuple[float, bytes]:
    table = tables.conformed(tables.parse(submission), self.sample)
    count = len(next(iter(self.truths.values())))
    score = tables.score(self.metric, self.truths, {k: x[-count:] for k, x in table.items()})
    return score, tables.written({k: x[:-count] for k, x in table.items()})


def held_out(
  whole: Whole, sample_name: str, train: Table, test: Table, metric: Metric, scratch: Path
) -> list[Fold]:
  """Each holds out another fifth. A large table needs only one."""
  key, *targets = whole.sample
  known = ~np.any([np.isin(train[name], tables.MISSING) for name in targets], 0)
  parts, folds = fifths(train[targets[0]], np.flatnonzero(known)), list[Fold]()
  for number, rows in enumerate(parts[: math.ceil(_ENOUGH_ROWS / len(parts[0]))]):
    held = tables.rows_of(train, rows)
    if key not in train or set(held[key]) & set(test[key]):
      held[key] = _new_ids(test[key], len(rows))
    shown = held | {name: np.resize(whole.sample[name][:1], len(rows)) for name in targets}
    files = {
      "train.csv": tables.rows_of(train, np.delete(np.arange(len(known)), rows)),
      "test.csv": {name: np.concatenate([x, shown[name]]) for name, x in test.items()},
      sample_name: {name: np.concatenate([x, shown[name]]) for name, x in whole.sample.items()},
    }
    inputs = whole.inputs | tables.write_all(files, scratch / str(number))
    folds.append(HeldOut(inputs, files[sample_name], {x: held[x] for x in whole.sample}, metric))
  return folds


def fifths(labels: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
  """Of `rows`, and of each label's."""
  shuffled = np.random.default_rng(0).permutation(rows)
  ranked = shuffled[np.argsort(labels[shuffled].astype(str), stable=True)]
  return [np.sort(ranked[n::_PARTS]) for n in range(_PARTS)]


def _new_ids(taken: np.ndarray, count: int) -> np.ndarray:
  numbers = tables.numbers(taken)
  first = 1 if numbers is None else int(numbers.max(initial=0)) + 1
  return np.array([str(first + n) for n in range(count)], object)
