"""GRPO on coded arithmetic, where it gets almost no reward. Set a guide to compare the methods.

A small random model first learns the form and the arithmetic, which stands in for pretraining.
"""

import rl4reason
from rl4reason.tasks.chains import WORDS

_WARM_UP = {"method": "sft", "data.train": "chains:warm_up", "prompts_per_step": 32}
_WARM_UP |= {"optimizer.learning_rate": 3e-3, "optimizer.warmup_steps": 20}


def get_config() -> rl4reason.Config:
  config = rl4reason.Config(steps=1000, checkpoint_every=200, prompts_per_step=16)
  config.stages = [
    rl4reason.Stage("warm_up", dict(_WARM_UP), steps=800),
    rl4reason.Stage("rl", steps=200),
  ]
  config.model.scratch.heads, config.model.scratch.rope_theta = 4, 100.0
  config.model.scratch.alphabet = WORDS
  config.data.train, config.data.eval = "chains:train", "chains:test"
  config.reward = rl4reason.CorrectAnswer("last-number")
  config.sampling.max_new_tokens, config.sampling.max_rows = 24, 512
  config.micro_batch_tokens = 1152
  config.optimizer.learning_rate = 3e-4
  config.evaluation.every = 50
  return config
