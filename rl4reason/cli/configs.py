"""Lists the shipped configs, or prints one with all its keys.

rl4reason configs
rl4reason configs --config=grpo_tiny --config.objective=dapo
"""

import json
from typing import Any

from absl import flags

import rl4reason
from rl4reason.cli.flags import CONFIG_HELP
from rl4reason.experiments.shipped import shipped_configs, summary
from rl4reason.runtime import settings
from rl4reason.runtime.errors import UserError


def define_flags(values: flags.FlagValues) -> None:
  flags.DEFINE_string("config", None, CONFIG_HELP, values)


def run(args: Any) -> None:
  if args.config:
    config = rl4reason.load_config(args.config)
    settings.override(config, args.overrides)
    settings.check(config)
    print(json.dumps(settings.describe(config), indent=2))
  elif args.overrides:
    raise UserError("Name the config to change with --config.")
  else:
    for name, path in shipped_configs().items():
      print(f"{name:25}{summary(path)}")
