"""`grpo_chains` with an expert who skips steps that the student needs. Set a guide to solve it.

SFT learns little from these traces at equal compute, and GRPO gets almost no reward. A hint from a
trace leaves fewer steps to get right.
"""

import rl4reason


def get_config() -> rl4reason.Config:
  config = rl4reason.load_config("grpo_chains")
  config.steps, config.max_generated_tokens = 2000, None
  config.data.train = "skipping_chains:train"
  # The warm-up's loss levels off near 0.365. If it stops at 0.4, the guides can all fail.
  config.stages[0].changes |= {"data.train": "skipping_chains:warm_up", "until_loss": 0.365}
  return config
