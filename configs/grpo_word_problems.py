"""SmolLM2-135M-Instruct answers one-step word problems in prose. It is sized for 2 cores."""

import rl4reason


def get_config() -> rl4reason.Config:
  config = rl4reason.Config(steps=52, checkpoint_every=13, prompts_per_step=4)
  config.model.path = "HuggingFaceTB/SmolLM2-135M-Instruct"
  config.data.train = "word_problems:train"
  config.data.eval = "word_problems:test"  # The settings were chosen on word_problems:dev.
  config.reward = rl4reason.CorrectAnswer("last-number")
  config.sampling.max_new_tokens = 28
  config.sampling.temperature = 0.7
  config.optimizer.learning_rate = 1.5e-5
  config.optimizer.schedule = "linear"
  config.optimizer.decay_steps = 66
  config.evaluation.every = 0
  config.evaluation.problems = 128
  config.evaluation.lenient_baseline = True
  return config
