"""R3 on a task with labels, such as NLI or multiple choice. Not trained here.

Put train.json and test.json in a folder labels/. A trace ends in "### LABEL". The steps suit 5,000
rows: 5 epochs of SFT and 5 of the mixed data. For these tasks the paper's critic is a
model of its own; ours is a head on the policy.
"""

import rl4reason


def get_config() -> rl4reason.Config:
  config = rl4reason.load_config("r3_gsm8k")
  config.steps, config.stages[0].steps, config.evaluation.every = 1950, 98, 390
  config.prompts_per_step = 64
  config.data.train, config.data.eval = "labels/train.json", "labels/test.json"
  config.data.max_prompt_tokens, config.sampling.max_new_tokens = 1024, 1024
  config.sampling.temperature = 0.7
  config.reward = rl4reason.CorrectAnswer("###")
  config.objective.kl = 0.3
  config.optimizer.learning_rate = 2e-6
  return config
