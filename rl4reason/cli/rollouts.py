"""Prints what a run was trained on, as JSON lines: its stored rollouts, or its problems.

  rl4reason rollouts --workdir=runs/tiny --step=10
  rl4reason rollouts --workdir=runs/tiny --by-problem

A rollout has its step, question, response, reward, terms and advantage. A problem has the numbers
of attempts at it and of those that solved it.
"""

import json
from typing import Any

from absl import flags

import rl4reason


def define_flags(values: flags.FlagValues) -> None:
  flags.DEFINE_string("workdir", None, "The folder of the training run.", values, required=True)
  flags.DEFINE_integer("step", None, "Prints only this step, counted from 1.", 1, None, values)
  flags.DEFINE_string("problem", None, "Prints only the problem with this id.", values)
  text = "Prints a line for each problem instead, with its attempts and successes."
  flags.DEFINE_boolean("by-problem", False, text, values)


def run(args: Any) -> None:
  rows: Any
  if args.by_problem:
    problems = rl4reason.read_attempts(args.workdir, step=args.step)
    rows = [row for row in problems if args.problem in (None, row["problem_id"])]
  else:
    rows = rl4reason.read_rollouts(args.workdir, step=args.step, problem=args.problem)
  for row in rows:
    print(json.dumps(row))
