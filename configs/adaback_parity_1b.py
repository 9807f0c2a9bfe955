"""The chain of parities as published: 12 steps of SFT, then AdaBack. Not trained here.

The shortcut is open, so read forced_accuracy before believing the reward.
"""

import rl4reason


def get_config() -> rl4reason.Config:
  config = rl4reason.load_config("adaback_gsm8k")
  sft = {"method": "sft", "optimizer.learning_rate": 1e-5}  # This rate is ours.
  config.stages = [rl4reason.Stage("sft", sft, steps=12), rl4reason.Stage("rl")]
  config.data.train, config.data.eval = "parity:train", "parity:test"
  config.prompt.template = "{question}\n"
  config.sampling.max_new_tokens = 100
  config.reward, config.guide = rl4reason.Parity(forced_share=0.0), rl4reason.AdaBack()
  return config
