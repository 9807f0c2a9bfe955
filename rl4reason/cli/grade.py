"""Grades {response, answer} rows, and prints one JSON line for each, in order.

rl4reason grade --input=rows.jsonl --answer-format='####'
"""

import collections
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rl4reason.cli.flags import grading_flags, print_rows, reward_from
from rl4reason.cli.flags.kinds import Flag, Flags

_log = logging.getLogger(__name__)


def flags() -> Flags:
  return {
    "input": Flag("The file of rows to grade, or - for standard input.", required=True),
    **grading_flags(),
  }


def run(args: Any) -> None:
  from rl4reason.evaluation.regrade import grade_file

  path, reward = Path("/dev/stdin" if args.input == "-" else args.input), reward_from(args)
  counts: collections.Counter[str] = collections.Counter()

  def counted() -> Iterator[dict[str, Any]]:
    for row in grade_file(path.expanduser(), reward):
      counts[row["status"]] += 1
      yield row

  print_rows(counted())
  _log.info("%s.", ", ".join(f"{status}: {count}" for status, count in counts.most_common()))
