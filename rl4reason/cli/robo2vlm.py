"""Makes multiple-choice questions from robot episodes, and prints one JSON object.

  rl4reason robo2vlm --episodes=droid_100/1.0.0 --output=runs/questions

Run again, it resumes. The output gets Parquet files, a TFDS data set and contact_sheet.png.
"""

import json
from typing import Any

from absl import flags

import rl4reason
from rl4reason.cli.flags import Keys, define_keys, set_keys

_KEYS: Keys = {
  "gripper": ("signals.gripper", "Its signal, such as state[6], if the data set is unknown."),
  "gripper-open": ("signals.gripper_open", "The signal's value when wide open."),
  "gripper-closed": ("signals.gripper_closed", "The signal's value when shut on nothing."),
  "position": ("signals.position", "The gripper's x, y and z in metres, such as state[0:3]."),
  "force": ("signals.force", "A force signal, to confirm contact."),
  "calibration": ("calibration", "A JSON file with the cameras' poses and intrinsics."),
  "assume-success": ("assume_success", "true counts episodes of unknown outcome as successes."),
  "per-answer": ("per_answer", "The most questions with one answer in a family (default: 4)."),
  "test-share": ("test_share", "Of episodes, if the data set has no splits (default: 0.2)."),
  "limit": ("limit", "Take only the first so many episodes."),
  "seed": ("seed", "Seeds the split and the questions (default: 0)."),
  "workers": ("workers", "Processes (default: one a core)."),
}


def define_flags(values: flags.FlagValues) -> None:
  flags.DEFINE_string(
    "episodes", None, "A folder of RLDS, LeRobot or DROID.", values, required=True
  )
  flags.DEFINE_string("output", None, "The folder to write.", values, required=True)
  define_keys(_KEYS, values)


def run(args: Any) -> None:
  config = rl4reason.Robo2VlmConfig(args.episodes)
  set_keys(_KEYS, args, config)
  print(json.dumps(rl4reason.run_robo2vlm(config, args.output)))
