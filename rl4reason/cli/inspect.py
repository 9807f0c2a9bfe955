"""Prints a data set's examples as they are read, one JSON line each.

rl4reason inspect --data=math/train.parquet --where=level=3-5 --limit=3
"""

import logging
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from absl import flags

from rl4reason.cli.flags import dataset_from, define_data_flags
from rl4reason.cli.output import print_rows

if TYPE_CHECKING:
  from rl4reason.data.example import Example

_log = logging.getLogger(__name__)


def define_flags(values: flags.FlagValues) -> None:
  flags.DEFINE_multi_string(
    "data",
    None,
    "The data set: a file, a folder, tfds:NAME, or the name of a built-in set.",
    values,
    required=True,
  )
  define_data_flags(values)


def run(args: Any) -> None:
  from rl4reason.tasks.sources import stream_examples

  examples = (x for path in args.data for x in stream_examples(dataset_from(args, path)))
  print_rows(_rows(examples))


def _rows(examples: Iterable["Example"]) -> Iterator[dict[str, Any]]:
  count = unanswered = 0
  for example in examples:
    count += 1
    if not example.answer and (unanswered := unanswered + 1) <= 5:
      _log.warning("%s has an empty answer.", example)
    yield {"question": example.question, "answer": example.answer, "solution": example.solution} | (
      example.details()
    )
  _log.info("%d examples%s.", count, f", {unanswered} with an empty answer" if unanswered else "")
