"""The recipe of Qwen2.5-32B-ES-MATH, sized for a TPU v5e:16x16. Not trained.

It trains on the file that grpo_math_7b does. The five benchmarks are the folder
datasets/evaluation_suite of github.com/sail-sg/understand-r1-zero. The mesh, the rows at once and
the greedy evaluations are our settings.
"""

import rl4reason


def get_config() -> rl4reason.Config:
  config = rl4reason.Config(method="es", steps=500, checkpoint_every=10, prompts_per_step=1024)
  config.model.path = "Qwen/Qwen2.5-32B"
  config.es.population, config.es.sigma, config.es.alpha = 32, 0.001, 0.0005
  config.data.train = rl4reason.Dataset("math_train/train.parquet", where=["level=3-5"])
  config.data.eval = "evaluation_suite/"
  config.prompt.template = "math"
  config.sampling.max_new_tokens, config.sampling.temperature = 8192, 0.0
  config.mesh.tensor = 8  # A member takes 8 chips, so all 32 run side by side.
  config.sampling.max_rows = 16
  config.evaluation.every = 50
  config.evaluation.k, final = 256, config.evaluation.sampling
  final.max_new_tokens, final.temperature, final.top_p, final.max_rows = 16_384, 0.6, 0.95, 8
  return config
