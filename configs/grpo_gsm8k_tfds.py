"""grpo_gsm8k, with its data from TensorFlow Datasets.

The first run downloads GSM8K into ~/tensorflow_datasets, or into TFDS_DATA_DIR.
"""

import rl4reason


def get_config() -> rl4reason.Config:
  config = rl4reason.load_config("grpo_gsm8k")
  # TFDS's `annotation` stops before the final answer, so the whole `answer` is the trace.
  config.data.train = rl4reason.Dataset("tfds:gsm8k", split="train", solution_field="answer")
  config.data.eval = rl4reason.Dataset("tfds:gsm8k", split="test", solution_field="answer")
  return config
