"""Checks whether this machine can train, and prints the findings as a table or, piped, as JSON.

  rl4reason doctor
  rl4reason doctor --config=grpo_quickstart --workdir=runs/quickstart

With a config, it also checks that config's data, model and size. Keys can be set with
--config.KEY=VALUE.
"""

import json
from typing import Any

import rl4reason
from rl4reason.cli.flags import CONFIG_HELP, config_from
from rl4reason.cli.flags.kinds import Flag, Flags
from rl4reason.cli.flags.terminal import is_terminal, print_table
from rl4reason.runtime.errors import UserError


def flags() -> Flags:
  return {
    "config": Flag(CONFIG_HELP),
    "workdir": Flag("The folder or gs:// path that a run would write.", default="runs"),
  }


def run(args: Any) -> None:
  found = rl4reason.doctor(config_from(args), args.workdir)
  if is_terminal():
    print_table(
      [
        {"Check": name, "Result": "ok" if x["ok"] else "FAILED" if x["needed"] else "not needed"}
        | {"Detail": x["detail"]}
        for name, x in found["checks"].items()
      ]
    )
  else:
    print(json.dumps(found, indent=2))
  if not found["ok"]:
    failed = [name for name, x in found["checks"].items() if x["needed"] and not x["ok"]]
    raise UserError(f"These checks failed: {', '.join(failed)}.")
