"""Compiles an experiment for GPUs or a TPU slice without having them, and says whether it fits.

  rl4reason plan --config=grpo_gsm8k --topology=l4
  rl4reason plan --config=grpo_math_7b --topology=v5e:8x8

It needs the devices' compiler, and no weights or data. Keys can be set with --config.KEY=VALUE.
"""

import json
import os
from typing import Any

from rl4reason.cli.flags import CONFIG_HELP, config_from
from rl4reason.cli.flags.kinds import Flag, Flags


def flags() -> Flags:
  return {
    "config": Flag(CONFIG_HELP, required=True),
    "topology": Flag(
      "h100, a100-80gb, a100-40gb, l4 or t4, with :N for several; or a slice such as v5e:8x8.",
      required=True,
    ),
  }


def run(args: Any) -> None:
  # This must be set before JAX is imported, or JAX would look for real devices.
  os.environ["JAX_PLATFORMS"] = "cpu"
  from rl4reason.devices.topology import compile_only_devices
  from rl4reason.experiments.kinds import plan

  config = config_from(args)
  with compile_only_devices(args.topology) as devices:
    found = plan(config, devices)
  print(json.dumps({"topology": args.topology} | found))
