"""LUFFY on grpo_tiny's task. No download; seconds on a CPU."""

import rl4reason


def get_config() -> rl4reason.Config:
  config = rl4reason.load_config("grpo_tiny")
  config.guide, config.objective = rl4reason.Luffy(), rl4reason.Objective.named("luffy")
  config.samples_per_prompt, config.sampling.max_new_tokens = 8, 6
  config.steps, config.optimizer.learning_rate = 120, 3e-3
  return config
