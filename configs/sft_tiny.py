"""SFT on the traces of grpo_tiny's task. No download; seconds on a CPU."""

import rl4reason


def get_config() -> rl4reason.Config:
  config = rl4reason.load_config("grpo_tiny")
  config.method, config.prompts_per_step = "sft", 64
  config.sampling.max_new_tokens = 6
  return config
