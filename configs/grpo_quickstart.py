"""What `make run` trains: SmolLM2-135M-Instruct on generated word problems, sized for 2 cores."""

import rl4reason


def get_config() -> rl4reason.Config:
  config = rl4reason.Config(steps=40, checkpoint_every=10, prompts_per_step=4)
  config.model.path = "HuggingFaceTB/SmolLM2-135M-Instruct"
  config.data.train = "word_problems:train"
  config.data.eval = "word_problems:test"
  config.sampling.max_new_tokens = 24
  config.optimizer.learning_rate = 1e-5
  config.evaluation.every = 20
  config.evaluation.problems = 128
  config.evaluation.lenient_baseline = True
  return config
