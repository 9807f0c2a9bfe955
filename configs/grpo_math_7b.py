"""GRPO on MATH with Qwen2.5-7B and long responses, sized for a TPU v5e:8x8. Not trained.

MATH's 7,500 training problems are data/math/train.parquet of
github.com/TianHongZXY/RLVR-Decomposed. MATH-500 is examples/simplelr_math_eval/data/math500 of
github.com/hkust-nlp/simpleRL-reason. Put them in math_train/ and math500/.
"""

import rl4reason


def get_config() -> rl4reason.Config:
  config = rl4reason.Config(steps=500, checkpoint_every=10, prompts_per_step=128)
  config.model.path = "Qwen/Qwen2.5-7B"
  config.model.remat = True
  config.mesh.tensor = 4  # One for each key-value head.
  config.data.train = "math_train/train.parquet"
  config.data.eval = "math500/test.jsonl"
  config.prompt.template = "math"
  config.sampling.max_new_tokens = 8192
  config.sampling.max_rows = 64
  config.micro_batch_tokens = 16_384
  config.evaluation.every = 50
  return config
