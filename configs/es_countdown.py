"""Countdown as in "Evolution Strategies at Scale" (arXiv:2509.24372). Not trained here.

The problems are generated, with the paper's 200 for training; data.train also reads its JSON file.
"""

import rl4reason


def get_config() -> rl4reason.Config:
  config = rl4reason.Config(method="es", steps=500, checkpoint_every=25, prompts_per_step=200)
  config.model.path = "Qwen/Qwen2.5-3B-Instruct"
  config.es.population, config.es.sigma, config.es.alpha = 30, 0.001, 0.0005
  config.data.train = rl4reason.Dataset("countdown:train", limit=200)
  config.data.eval = "countdown:test"
  config.reward = rl4reason.Countdown()
  config.sampling.max_new_tokens, config.sampling.temperature = 1024, 0.0
  config.sampling.max_rows, config.evaluation.every = 200, 25
  return config
