"""Writes a problem file from stored generations: by difficulty, or with right responses as traces.

rl4reason select --responses=runs/samples --pass-rate=0.1:0.9 --output=medium.jsonl
rl4reason select --responses=runs/samples --solution=shortest --output=traces.jsonl
"""

import json
from typing import Any

from absl import flags

import rl4reason
from rl4reason.cli import flags as shared
from rl4reason.cli.sampling_run import paths_in
from rl4reason.runtime.errors import UserError


def define_flags(values: flags.FlagValues) -> None:
  text = "A file of stored generations, or an evaluation's workdir."
  flags.DEFINE_multi_string("responses", None, text, values, required=True)
  flags.DEFINE_string("output", None, "The new .jsonl file to write.", values, required=True)
  text = "LOW:HIGH keeps the problems whose share of right responses lies between the two."
  flags.DEFINE_string("pass-rate", "0:1", text, values)
  text = "Makes this right response each row's trace, and leaves out the rows that have none."
  flags.DEFINE_enum("solution", None, ["shortest", "first", "longest"], text, values)
  text = "The data set that was evaluated, which gives rows back their images and other fields."
  flags.DEFINE_string("data", None, text, values)
  shared.define_grading_flags(values)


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
