"""Lists the shipped configs, or prints one with all its keys.

rl4reason configs
rl4reason configs --config=grpo_tiny --config.objective=dapo
"""

import json
from typing import Any

from rl4reason.cli.flags import CONFIG_HELP, config_from
from rl4reason.cli.flags.kinds import Flag, Flags
from rl4reason.experiments.shipped import shipped_configs, summary
from rl4reason.runtime import settings


def flags() -> Flags:
  return {"config": Flag(CONFIG_HELP)}


def run(args: Any) -> None:
  if config := config_from(args):
    settings.check(config)
    print(json.dumps(settings.describe(config), indent=2))
  else:
    for name, path in shipped_configs().items():
      print(f"{name:25}{summary(path)}")
