"""Prints what a run was trained on, as JSON lines: its stored rollouts, or its problems.

  rl4reason rollouts --workdir=runs/tiny --step=10
  rl4reason rollouts --workdir=runs/tiny --by-problem

A rollout has its step, question, response, reward, terms and advantage. A problem has the numbers
of attempts at it and of those that solved it.
"""

import json
from typing import Any

import rl4reason
from rl4reason.cli.flags.kinds import Flag, Flags
from rl4reason.runtime.settings import Count


def flags() -> Flags:
  return {
    "workdir": Flag("The folder of the training run.", required=True),
    "step": Flag("Prints only this step, counted from 1.", Count),
    "problem": Flag("Prints only the problem with this id."),
    "by-problem": Flag("Prints each problem's attempts and successes instead.", bool, False),
  }


def run(args: Any) -> None:
  rows: Any
  if args.by_problem:
    problems = rl4reason.read_attempts(args.workdir, step=args.step)
    rows = [row for row in problems if args.problem in (None, row["problem_id"])]
  else:
    rows = rl4reason.read_rollouts(args.workdir, step=args.step, problem=args.problem)
  for row in rows:
    print(json.dumps(row))
