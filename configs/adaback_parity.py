"""AdaBack on chains of 16 parities, with a small random model and the shortcut closed.

A warm-up on two simpler drills stands in for pretraining, and 12 steps of SFT teach the format.
"""

import rl4reason

_WARM_UP = {"method": "sft", "data.train": "parity:drills", "optimizer.learning_rate": 2e-3}
_FORMAT = {"method": "sft", "prompts_per_step": 256}


def get_config() -> rl4reason.Config:
  config = rl4reason.Config(steps=1000, checkpoint_every=200, prompts_per_step=32)
  config.stages = [
    rl4reason.Stage("warm_up", _WARM_UP | {"optimizer.warmup_steps": 30}, steps=800),
    rl4reason.Stage("format", dict(_FORMAT), steps=12),
    rl4reason.Stage("rl"),
  ]
  config.model.scratch.heads, config.model.scratch.rope_theta = 4, 100.0
  config.model.scratch.alphabet = ("0", "1", "copy", "tally")
  config.data.train, config.data.eval = "parity:train", "parity:test"
  config.reward = rl4reason.Parity()
  config.guide = rl4reason.AdaBack(threshold=0.7, recovery=0.1)
  config.sampling.max_new_tokens, config.sampling.max_rows = 34, 512
  config.micro_batch_tokens = 1024
  config.optimizer.learning_rate = 5e-4
  config.evaluation.every = 200
  return config
