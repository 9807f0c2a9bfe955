"""Compares runs and evaluations: a page to read, a table and a figure to publish.

  rl4reason report runs/sweep --output=report.html
  rl4reason report runs/sweep evals --baseline=grpo --output=table.tex --output=figure.pdf
  rl4reason report runs --watch

Each folder is a workdir of `train` or `eval`, or holds some up to three levels down.
"""

import collections
import logging
from collections.abc import Sequence
from typing import Any

import rl4reason
from rl4reason.cli.flags import PAIR_UNLIKE
from rl4reason.cli.flags.kinds import Flag, Flags
from rl4reason.cli.flags.terminal import is_terminal, print_table
from rl4reason.runtime.errors import UserError

TAKES_PATHS = True


def flags() -> Flags:
  return {
    "output": Flag(
      "A file to write: the page (.html), the table (.md, .csv, .tex, .json) or the figure "
      "(.pdf, .svg, .png).",
      Sequence[str],
      ["report.html"],
    ),
    "baseline": Flag("The name or a folder of the method to compare with (default: the first)."),
    "pair-unlike": PAIR_UNLIKE,
    "watch": Flag("Writes the files again whenever a run changes, until you stop it.", bool, False),
  }


def run(args: Any) -> None:
  if not args.paths:
    raise UserError("Name the runs to compare: rl4reason report DIR... --output=FILE.html")
  options = {"baseline": args.baseline, "pair_unlike": args.pair_unlike}
  if args.watch:
    from rl4reason.evaluation.reporting.report import watch

    said = collections.Counter[str]()

    def is_new(record: logging.LogRecord) -> bool:
      said[record.getMessage()] += 1
      return said[record.getMessage()] == 1

    for handler in logging.getLogger("rl4reason").handlers:
      handler.addFilter(is_new)
    tables = watch(args.paths, args.output, **options)
  else:
    tables = iter([rl4reason.report(args.paths, args.output, **options)])
  shown = None
  for table in tables:
    if table != shown:
      if is_terminal():
        print_report(table)
      print(*args.output, sep="\n", flush=True)
    shown = table


def print_report(table: list[dict[str, Any]]) -> None:
  """Prints the results that `report` returned, and the differences from the baseline."""
  from rl4reason.evaluation.reporting.table_files import readable_tables

  for title, rows in readable_tables(table).items():
    print_table(rows, title)
