"""Evolution strategies on grpo_tiny's task. No download; a minute on a CPU."""

import rl4reason


def get_config() -> rl4reason.Config:
  config = rl4reason.load_config("grpo_tiny")
  config.method, config.sampling.temperature = "es", 0.0
  # ES needs more members the more weights there are, so the model and its answer are smaller.
  config.model.scratch.layers = config.sampling.max_new_tokens = 1
  config.steps, config.prompts_per_step = 20, 32
  config.es.population, config.es.sigma, config.es.alpha = 64, 0.01, 0.04
  return config
