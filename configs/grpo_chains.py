"""GRPO on coded arithmetic, where it gets almost no reward. Set a guide to compare the methods.

A small random model first learns the form and the arithmetic, which stands in for pretraining.
"""

import rl4reason
from rl4reason.tasks.chains import WORDS

_WARM_UP = {"method": "sft", "data.train": "chains:warm_up", "optimizer.learning_rate": 3e-3}


def get_config() -> rl4reason.Config:
  config = rl4reason.Config(steps=400, checkpoint_every=100, prompts_per_step=32)
  config.max_generated_tokens = 1_228_800  # What 200 steps without hints can generate.
  config.stages = [
    rl4reason.Stage("warm_up", _WARM_UP | {"optimizer.warmup_steps": 20}),
    rl4reason.Stage("rl", steps=200),
  ]
  config.model.scratch.heads, config.model.scratch.rope_theta = 4, 100.0
  config.model.scratch.alphabet = WORDS
  config.data.train = "chains:train"
  config.data.eval = "chains:test"  # The settings were chosen on chains:dev.
  config.reward = rl4reason.CorrectAnswer("last-number")
  config.sampling.max_new_tokens, config.sampling.max_rows = 24, 512
  config.micro_batch_tokens = 1152
  # Without a KL term, lucky guesses can lock a letter to a wrong operation.
  config.objective = rl4reason.Objective(kl=0.1, kl_estimator="k2")
  config.optimizer.learning_rate = 5e-4
  config.evaluation.every = 20
  return config
