"""GRPO on GSM8K, with a model small enough to try on a CPU.

Put train.jsonl and test.jsonl of github.com/openai/grade-school-math in a folder gsm8k/, or
point data.train and data.eval at them.
"""

import rl4reason


def get_config() -> rl4reason.Config:
  config = rl4reason.Config(steps=500, checkpoint_every=25, prompts_per_step=4)
  config.model.path = "HuggingFaceTB/SmolLM2-135M-Instruct"
  config.data.train = "gsm8k/train.jsonl"
  config.data.eval = "gsm8k/test.jsonl"
  config.reward = rl4reason.CorrectAnswer("last-number")
  config.sampling.max_new_tokens = 256
  config.sampling.temperature = 0.7
  config.optimizer.learning_rate = 3e-6
  config.evaluation.problems = 128
  return config
