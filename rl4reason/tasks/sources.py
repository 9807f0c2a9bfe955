"""Examples from whatever a config or a command names, alone or mixed."""

import collections
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rl4reason.data.dataset import Dataset, entries_of, read_entries, select
from rl4reason.data.example import Example
from rl4reason.data.fields import FieldNames
from rl4reason.data.files import is_remote, is_robo2vlm_output
from rl4reason.data.formats.arrow import HuggingFaceDataset, rows_of
from rl4reason.runtime import settings
from rl4reason.runtime.errors import UserError, suggest
from rl4reason.tasks import BUILT_IN, gsm8k

REWRITES = gsm8k.REWRITES | {
  "answer_only": lambda found: (
    dataclasses.replace(x, solution=f"Answer: {x.answer}") for x in found
  )
}
_Row = Example | Mapping[str, Any]
_One = str | os.PathLike[str] | Dataset | HuggingFaceDataset | Callable[[], Sequence[_Row]]
Source = _One | Sequence[_One | _Row]

MAX_MIXED_EXAMPLES = 100_000_000


def load_examples(source: Source, *, keep_unanswered: bool = False) -> list[Example]:
  """Reads the examples of a data set, or of a mix of several.

  Args:
    source: a path, a name, a `Dataset`, a `datasets.Dataset`, a list of dicts or of `Example`, a
      function that returns such a list, or a list of any of those. A mix meets its weights by
      repeating the scarcer data sets, so that none loses rows.
    keep_unanswered: keeps a row that states no answer although most rows do, as SFT wants.
  """
  if isinstance(source, str | os.PathLike | Dataset):
    dataset = source if isinstance(source, Dataset) else Dataset(source)
    return list(stream_examples(dataset, keep_unanswered=keep_unanswered))
  read = functools.partial(
    entries_of, names=FieldNames(), folder=Path(), keep_unanswered=keep_unanswered
  )
  if isinstance(source, HuggingFaceDataset):
    return _checked([example for example, _ in read(rows_of(source, "the data set"))])
  if not callable(source) and not isinstance(source, Sequence):
    raise UserError(f"Cannot read examples from {source!r:.80}. Give a path, or a list of dicts.")
  items: list[Any] = list(source() if callable(source) else source)
  if all(isinstance(item, Mapping) for item in items):
    rows = ((f"row {number}", dict(row)) for number, row in enumerate(items, 1))
    return _checked([example for example, _ in read(rows)])
  if callable(source) or all(isinstance(item, Example) for item in items):
    return _checked(items)
  parts = [
    load_examples([x] if isinstance(x, Example | Mapping) else x, keep_unanswered=keep_unanswered)
    for x in items
  ]
  weights = [weight for item in items if (weight := getattr(item, "weight", None))]
  if weights and len(weights) < len(items):
    raise UserError("Give a weight to every data set of a mix, or to none.")
  return _mixed(parts, weights) if weights else [example for part in parts for example in part]


def load_benchmarks(source: Source, *, keep_unanswered: bool = False) -> list[Example]:
  """Returns examples to evaluate on. A `limit` applies to each benchmark that `source` holds."""
  load = functools.partial(load_examples, keep_unanswered=keep_unanswered)
  examples = load(source := with_split(source, "test"))
  if not isinstance(source, Dataset) or not source.limit or _benchmark(examples[0]) is None:
    return examples
  whole = load(dataclasses.replace(source, limit=None))
  return [x for x, rank in zip(whole, _ranks(whole), strict=True) if rank < source.limit]


def load_held_out(
  source: Source, count: int | None, *, keep_unanswered: bool = False
) -> list[tuple[Source, list[Example]]]:
  """Returns each source of a mix with its share of `count` examples, or with all of its own.

  Each benchmark gives an equal share, and at least one example.
  """
  is_mix = isinstance(source, list | tuple) and not any(
    isinstance(x, Example | Mapping) or getattr(x, "weight", None) for x in source
  )
  sources: Any = source if is_mix and source else [source]
  parts = [load_benchmarks(x, keep_unanswered=keep_unanswered) for x in sources]
  ranks = [rank for part in parts for rank in _ranks(part)]
  by_rank = sorted(range(len(ranks)), key=ranks.__getitem__)
  chosen, places = set(by_rank[: count and max(count, ranks.count(0))]), itertools.count()
  return [
    (own, [example for example in part if next(places) in chosen])
    for own, part in zip(sources, parts, strict=True)
  ]


def _benchmark(example: Example) -> str | None:
  return None if (name := example.extra.get("data_source")) is None else str(name)


def _ranks(examples: Sequence[Example]) -> list[int]:
  """Returns each example's place among those of its own benchmark."""
  counters = collections.defaultdict[str | None, Iterator[int]](itertools.count)
  return [next(counters[_benchmark(example)]) for example in examples]


def with_split(source: Source, split: str) -> Source:
  """Selects `split` if the source is a folder that `robo2vlm` wrote and names no split itself."""
  dataset = Dataset(source) if isinstance(source, str | os.PathLike) else source
  if isinstance(dataset, Dataset) and not dataset.split and os.path.isdir(dataset.path):
    return dataclasses.replace(dataset, split=split) if is_robo2vlm_output(dataset.path) else source
  return source


def stream_examples(dataset: Dataset, *, keep_unanswered: bool = False) -> Iterator[Example]:
  """Yields one data set's examples, reading them as they are asked for."""
  settings.check(dataset)
  examples = _selected(dataset, keep_unanswered)
  return _rewritten(examples, dataset) if dataset.rewrite else examples


def _rewritten(examples: Iterator[Example], dataset: Dataset) -> Iterator[Example]:
  rewritten = REWRITES[str(dataset.rewrite)](examples)
  if dataset.rewrite == "programs":
    listed = list(rewritten)
    rewritten = iter(listed if any(example.solution for example in listed) else ())
  if (first := next(rewritten, None)) is None:
    raise UserError(
      f"rewrite={dataset.rewrite} is for GSM8K's form; it leaves nothing of use in {dataset.path}."
    )
  yield first
  yield from rewritten


def _selected(dataset: Dataset, keep_unanswered: bool) -> Iterator[Example]:
  name = os.fspath(dataset.path)
  named = f"{name}:{dataset.split}" if dataset.split else name
  if named in BUILT_IN:
    return select(((example, dict(example.extra)) for example in BUILT_IN[named]()), dataset)
  if not is_remote(name) and not (name and Path(name).expanduser().exists()):
    raise UserError(
      f"There is no file or folder {name}, and no built-in set of that name. "
      f"{suggest(named, BUILT_IN)}"
    )
  return select(read_entries(dataset, keep_unanswered=keep_unanswered), dataset)


def _checked(items: Sequence[object]) -> list[Example]:
  examples = []
  for item in items:
    if not (isinstance(item, Example) and {type(item.question), type(item.answer)} == {str}):
      raise UserError(
        f"It must hold dicts, or Examples of text questions and answers, not {item!r:.80}."
      )
    examples.append(item)
  if not examples:
    raise UserError("It holds no examples.")
  return examples


def _mixed(parts: Sequence[list[Example]], weights: Sequence[float]) -> list[Example]:
  scale = max(len(part) / weight for part, weight in zip(parts, weights, strict=True))
  if scale * sum(weights) > MAX_MIXED_EXAMPLES:
    raise UserError(f"These weights need a mix of over {MAX_MIXED_EXAMPLES:,} examples.")
  return [
    part[index % len(part)]
    for part, weight in zip(parts, weights, strict=True)
    for index in range(round(scale * weight))
  ]
