"""GRPO on a small random model that learns to repeat a digit. No download; seconds on a CPU."""

import rl4reason


def get_config() -> rl4reason.Config:
  config = rl4reason.Config(steps=60, checkpoint_every=20, prompts_per_step=16)
  config.samples_per_prompt = 16
  config.micro_batch_tokens = 768
  config.model.scratch.width = 32
  config.model.scratch.alphabet = "0123456789\n"
  config.data.train = "echo:train"
  config.data.eval = "echo:test"
  config.reward = rl4reason.CorrectAnswer("last-number")
  config.sampling.max_new_tokens = 2
  config.optimizer.learning_rate = 7e-3
  config.evaluation.every = 20
  return config
