"""GRPO on MATH with Qwen2.5-7B and long responses, sized for a TPU v5e:8x8. Compiled, not trained.

Put train.jsonl and test.jsonl of github.com/hendrycks/math in a folder math/, or point data.train
and data.eval at them.
"""

import rl4reason


def get_config() -> rl4reason.Config:
  config = rl4reason.Config(steps=500, checkpoint_every=10, prompts_per_step=128)
  config.model.path = "Qwen/Qwen2.5-7B"
  config.model.remat = True
  config.mesh.tensor = 4  # One for each key-value head.
  config.data.train = "math/train.jsonl"
  config.data.eval = "math/test.jsonl"
  config.prompt.template = "math"
  config.sampling.max_new_tokens = 8192
  config.sampling.max_rows = 64
  config.micro_batch_tokens = 16_384
  config.evaluation.every = 50
  config.evaluation.problems = 512
  return config
