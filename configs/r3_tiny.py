"""R3, the reverse curriculum, with PPO on grpo_tiny's task. No download; seconds on a CPU."""

import rl4reason


def get_config() -> rl4reason.Config:
  config = rl4reason.load_config("grpo_tiny")
  config.guide = rl4reason.ReverseCurriculum(starts=3)
  config.objective = rl4reason.Objective.named("ppo", value_weight=0.1)
  config.prompts_per_step, config.samples_per_prompt = 32, 8
  return config
