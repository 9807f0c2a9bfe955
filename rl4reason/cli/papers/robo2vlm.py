"""Makes multiple-choice questions from robot episodes, and prints one JSON object.

  rl4reason robo2vlm --episodes=droid_100/1.0.0 --output=runs/questions

Running the same command again resumes it.
The output gets Parquet files, a TFDS data set and contact_sheet.png.
"""

import json
from typing import Any

from absl import flags

import rl4reason
from rl4reason.cli.flags import Keys, define_keys, set_keys

_KEYS: Keys = {
  "gripper": (
    "signals.gripper",
    "The signal that holds the gripper's opening, such as state[6]. It is needed only for data "
    "sets that are not recognised.",
  ),
  "gripper-open": (
    "signals.gripper_open",
    "The gripper signal's value when the gripper is fully open.",
  ),
  "gripper-closed": (
    "signals.gripper_closed",
    "The gripper signal's value when the gripper is closed and empty.",
  ),
  "position": (
    "signals.position",
    "The signal with the gripper's x, y and z in metres, such as state[0:3].",
  ),
  "force": ("signals.force", "A force signal, which is used to confirm contact with an object."),
  "calibration": ("calibration", "A JSON file with the cameras' poses and intrinsics."),
  "assume-success": ("assume_success", "Counts episodes whose outcome is unknown as successes."),
  "per-answer": (
    "per_answer",
    "The maximum number of questions with the same answer, for each family of questions and "
    "each episode (default: 4).",
  ),
  "test-share": (
    "test_share",
    "The fraction of episodes held out for testing, if the data set has no splits (default: 0.2).",
  ),
  "limit": ("limit", "Reads only this many episodes."),
  "seed": ("seed", "The random seed for the split and the questions (default: 0)."),
  "workers": ("workers", "The number of worker processes (default: one for each core)."),
}


def define_flags(values: flags.FlagValues) -> None:
  flags.DEFINE_string(
    "episodes",
    None,
    "A folder of episodes in the RLDS, LeRobot or raw DROID format.",
    values,
    required=True,
  )
  flags.DEFINE_string(
    "output", None, "The folder to write the questions to.", values, required=True
  )
  define_keys(_KEYS, values, booleans=["assume-success"])


def run(args: Any) -> None:
  config = rl4reason.Robo2VlmConfig(args.episodes)
  set_keys(_KEYS, args, config)
  print(json.dumps(rl4reason.run_robo2vlm(config, args.output)))
