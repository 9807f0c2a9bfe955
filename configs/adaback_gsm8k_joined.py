"""AdaBack on two GSM8K problems at a time, its paper's Tensor-2 task. Not trained here."""

import rl4reason


def get_config() -> rl4reason.Config:
  config = rl4reason.load_config("adaback_gsm8k")
  config.data.train = rl4reason.Dataset("gsm8k/train.jsonl", rewrite="joined")
  config.data.eval = rl4reason.Dataset("gsm8k/test.jsonl", rewrite="joined")
  config.reward = rl4reason.JoinedAnswers()
  return config
