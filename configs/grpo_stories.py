"""SmolLM2-135M-Instruct on three-step word problems, where GRPO gets almost no reward.

Set a guide to compare the methods.
"""

import rl4reason


def get_config() -> rl4reason.Config:
  config = rl4reason.load_config("grpo_quickstart")
  config.steps, config.checkpoint_every = 40, 20
  config.data.train, config.data.eval = "stories:train", "stories:test"
  config.sampling.max_new_tokens = 32
  config.optimizer.learning_rate, config.optimizer.decay_steps = 3e-5, 50
  config.evaluation.lenient_baseline = False
  return config
