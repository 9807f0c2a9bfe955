"""AdaBack on chains of 16 parities, with a small random model and the shortcut closed.

A warm-up on drills stands in for pretraining. Then, as in the paper, come 12 steps of SFT on the
1,024 examples, and AdaBack under its published rule.
"""

import rl4reason

_WARM_UP = {"method": "sft", "data.train": "parity:drills", "optimizer.learning_rate": 2e-3}


def get_config() -> rl4reason.Config:
  config = rl4reason.Config(steps=1500, checkpoint_every=500, prompts_per_step=32)
  config.stages = [
    rl4reason.Stage("warm_up", _WARM_UP | {"optimizer.warmup_steps": 30}),
    rl4reason.Stage("sft", {"method": "sft", "prompts_per_step": 256}, steps=12),
    rl4reason.Stage("rl", steps=388),
  ]
  config.model.scratch.heads, config.model.scratch.rope_theta = 4, 100.0
  config.model.scratch.alphabet = ("0", "1")
  config.data.train = "parity:train"
  config.data.eval = "parity:test"  # The settings were chosen on parity:dev.
  config.reward, config.guide = rl4reason.Parity(), rl4reason.AdaBack()
  config.sampling.max_new_tokens, config.sampling.max_rows = 34, 512
  config.micro_batch_tokens = 1024
  config.optimizer.learning_rate = 3e-4
  return config
