"""Compiles an experiment for a TPU slice without having one, and says whether it fits.

  rl4reason plan --config=grpo_math_7b --topology=v5e:8x8

It needs the tpu extra, and no weights or data. Keys can be set with --config.KEY=VALUE.
"""

import json
import os
from typing import Any

from absl import flags

import rl4reason
from rl4reason.cli.flags import CONFIG_HELP
from rl4reason.runtime import settings


def define_flags(values: flags.FlagValues) -> None:
  flags.DEFINE_string("config", None, CONFIG_HELP, values, required=True)
  flags.DEFINE_string(
    "topology", None, "The TPU slice to compile for, such as v5e:8x8.", values, required=True
  )


def run(args: Any) -> None:
  # This must be set before JAX is imported, or JAX would look for real TPUs.
  os.environ["JAX_PLATFORMS"] = "cpu"
  from rl4reason.experiments.kinds import plan
  from rl4reason.runtime.topology import compile_only_devices

  config = rl4reason.load_config(args.config)
  settings.override(config, args.overrides)
  devices = compile_only_devices(args.topology)
  print(json.dumps({"topology": args.topology} | plan(config, devices)))
