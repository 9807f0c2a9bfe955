"""R3 with Python functions as the reasoning, run in the sandbox. Not trained here.

The traces are made from GSM8K's calculator marks.
"""

import rl4reason


def get_config() -> rl4reason.Config:
  config = rl4reason.load_config("r3_gsm8k")
  config.data.train = rl4reason.Dataset("gsm8k/train.jsonl", rewrite="programs")
  config.prompt.template += "\ndef solution():\n"
  config.reward = rl4reason.ProgramAnswer()
  config.objective.kl = 0.01
  return config
