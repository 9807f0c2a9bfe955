"""AdaBack on grpo_tiny's task. No download; seconds on a CPU."""

import rl4reason


def get_config() -> rl4reason.Config:
  config = rl4reason.load_config("grpo_tiny")
  config.guide = rl4reason.AdaBack(unaided_share=0.15)
  config.steps, config.optimizer.learning_rate = 120, 3e-3
  return config
