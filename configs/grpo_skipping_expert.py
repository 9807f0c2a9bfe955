"""`grpo_chains` with an expert who skips steps that the student needs. Set a guide to solve it.

SFT cannot learn these traces, and GRPO gets almost no reward. A hint still shortens the problem.
"""

import rl4reason


def get_config() -> rl4reason.Config:
  config = rl4reason.load_config("grpo_chains")
  config.steps, config.max_generated_tokens = 2000, None
  config.data.train = "skipping_chains:train"
  # The warm-up's loss levels off just below this. Ended at 0.4, it can leave every guide failing.
  config.stages[0].changes |= {"data.train": "skipping_chains:warm_up", "until_loss": 0.365}
  return config
