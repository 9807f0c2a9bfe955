"""Writes a problem file from stored generations: by difficulty, or with right responses as traces.

rl4reason select --responses=runs/samples --pass-rate=0.1:0.9 --output=medium.jsonl
rl4reason select --responses=runs/samples --solution=shortest --output=traces.jsonl
"""

import json
from collections.abc import Sequence
from typing import Any, Literal

import rl4reason
from rl4reason.cli import flags as shared
from rl4reason.cli.flags import paths_in
from rl4reason.cli.flags.kinds import Flag, Flags
from rl4reason.runtime.errors import UserError


def flags() -> Flags:
  return {
    "responses": Flag(
      "A file of stored generations, or an evaluation's workdir.", Sequence[str], required=True
    ),
    "output": Flag("The new .jsonl file to write.", required=True),
    "pass-rate": Flag(
      "LOW:HIGH keeps the problems whose share of right responses lies between the two.",
      default="0:1",
    ),
    "solution": Flag(
      "Makes this right response each row's trace, and leaves out the rows that have none.",
      Literal["shortest", "first", "longest"],
    ),
    "data": Flag("The data set that was evaluated, which gives rows back their other fields."),
    **shared.grading_flags(),
  }


def run(args: Any) -> None:
  try:
    low, high = args.pass_rate.split(":")
    pass_rate = float(low or 0), float(high or 1)
  except ValueError:
    raise UserError(f"--pass-rate is LOW:HIGH, such as 0.1:0.9, not '{args.pass_rate}'.") from None
  options = {"solution": args.solution, "reward": shared.reward_from(args), "data": args.data}
  print(
    json.dumps(
      rl4reason.select(paths_in(args.responses), args.output, pass_rate=pass_rate, **options)
    )
  )
