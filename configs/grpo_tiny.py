"""GRPO on a small random model that learns to repeat a digit. No download; seconds on a CPU."""

import rl4reason


def get_config() -> rl4reason.Config:
  config = rl4reason.Config(steps=40, checkpoint_every=10, prompts_per_step=16, micro_batch=64)
  config.data.train = "echo:train"
  config.data.eval = "echo:test"
  config.sampling.max_new_tokens = 4
  config.optimizer.learning_rate = 3e-3
  config.evaluation.every = 20
  return config
