"""Compares runs and evaluations: a page to read, a table and a figure to publish.

  rl4reason report runs/sweep --output=report.html
  rl4reason report runs/sweep evals --baseline=grpo --output=table.tex --output=figure.pdf

Each folder is a workdir of `train` or `eval`, or holds some up to three levels down.
"""

from typing import Any

from absl import flags

import rl4reason
from rl4reason.cli.flags import define_pair_unlike
from rl4reason.runtime.errors import UserError

TAKES_PATHS = True


def define_flags(values: flags.FlagValues) -> None:
  text = "A file to write: the page (.html), the table (.csv, .tex, .json) or the figure (.pdf, "
  flags.DEFINE_multi_string("output", ["report.html"], text + ".svg, .png).", values)
  text = "The name or a folder of the method to compare the others with (default: the first)."
  flags.DEFINE_string("baseline", None, text, values)
  define_pair_unlike(values)


def run(args: Any) -> None:
  if not args.paths:
    raise UserError("Name the runs to compare: rl4reason report DIR... --output=FILE.html")
  rl4reason.report(args.paths, args.output, baseline=args.baseline, pair_unlike=args.pair_unlike)
  print(*args.output, sep="\n")
