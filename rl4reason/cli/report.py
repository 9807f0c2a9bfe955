"""Draws training runs side by side, on one self-contained page.

  rl4reason report runs/sweep runs/other --output=report.html

Each folder is a workdir, or holds workdirs up to three levels down.
"""

from typing import Any

from absl import flags

from rl4reason.runtime.errors import UserError

TAKES_PATHS = True


def define_flags(values: flags.FlagValues) -> None:
  flags.DEFINE_string("output", "report.html", "The HTML file to write.", values)


def run(args: Any) -> None:
  from rl4reason.evaluation.report import report

  if not args.paths:
    raise UserError("Name the runs to compare: rl4reason report DIR... --output=FILE.html")
  report(args.paths, args.output)
  print(args.output)
