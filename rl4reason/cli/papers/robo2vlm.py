"""Makes multiple-choice questions from robot episodes, and prints one JSON object.

  rl4reason robo2vlm --episodes=droid_100/1.0.0 --output=runs/questions

Running the same command again resumes it.
The output gets Parquet files, a TFDS data set and contact_sheet.png.
"""

import json
from typing import Any

import rl4reason
from rl4reason.cli.flags.kinds import Flag, Flags, flags_of, set_keys

_KEYS = {
  "gripper=signals.gripper": "The signal that holds the gripper's opening, such as state[6]. It is"
  " needed only for data sets that are not recognised.",
  "gripper-open=signals.gripper_open": "The gripper signal's value when the gripper is fully open.",
  "gripper-closed=signals.gripper_closed": "The gripper signal's value when the gripper is closed "
  "and empty.",
  "position=signals.position": "The signal with the gripper's x, y and z in metres, such as "
  "state[0:3].",
  "force=signals.force": "A force signal, which is used to confirm contact with an object.",
  "calibration": "A JSON file with the cameras' poses and intrinsics.",
  "assume-success": "Counts episodes whose outcome is unknown as successes.",
  "per-answer": "The maximum number of questions with the same answer, for each family of "
  "questions and each episode.",
  "test-share": "The fraction of episodes held out for testing, if the data set has no splits.",
  "limit": "Reads only this many episodes.",
  "seed": "The random seed for the split and the questions.",
  "workers": "The number of worker processes (default: one for each core).",
}


def flags() -> Flags:
  return {
    "episodes": Flag(
      "A folder of episodes in the RLDS, LeRobot or raw DROID format.", required=True
    ),
    "output": Flag("The folder to write the questions to.", required=True),
    **flags_of(rl4reason.Robo2VlmConfig(""), _KEYS),
  }


def run(args: Any) -> None:
  config = rl4reason.Robo2VlmConfig(args.episodes)
  set_keys(flags(), args, config)
  print(json.dumps(rl4reason.run_robo2vlm(config, args.output)))
