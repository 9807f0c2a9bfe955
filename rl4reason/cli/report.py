"""Compares runs and evaluations: a page to read, a table and a figure to publish.

  rl4reason report runs/sweep --output=report.html
  rl4reason report runs/sweep evals --baseline=grpo --output=table.tex --output=figure.pdf

Each folder is a workdir of `train` or `eval`, or holds some up to three levels down.
"""

from collections.abc import Sequence
from typing import Any

import rl4reason
from rl4reason.cli.flags import PAIR_UNLIKE
from rl4reason.cli.flags.kinds import Flag, Flags
from rl4reason.runtime.errors import UserError

TAKES_PATHS = True


def flags() -> Flags:
  return {
    "output": Flag(
      "A file to write: the page (.html), the table (.csv, .tex, .json) or the figure (.pdf, "
      ".svg, .png).",
      Sequence[str],
      ["report.html"],
    ),
    "baseline": Flag("The name or a folder of the method to compare with (default: the first)."),
    "pair-unlike": PAIR_UNLIKE,
  }


def run(args: Any) -> None:
  if not args.paths:
    raise UserError("Name the runs to compare: rl4reason report DIR... --output=FILE.html")
  rl4reason.report(args.paths, args.output, baseline=args.baseline, pair_unlike=args.pair_unlike)
  print(*args.output, sep="\n")
