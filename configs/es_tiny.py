"""Evolution strategies on grpo_tiny's task. No download; seconds on a CPU."""

import rl4reason


def get_config() -> rl4reason.Config:
  config = rl4reason.load_config("grpo_tiny")
  config.method, config.sampling.temperature = "es", 0.0
  config.steps, config.prompts_per_step = 20, 32
  config.es.population, config.es.sigma, config.es.alpha = 32, 0.05, 0.05
  return config
