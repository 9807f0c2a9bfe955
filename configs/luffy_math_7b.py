"""LUFFY as published (arXiv:2504.14945). Not trained here.

Put openr1.parquet (Elliott/Openr1-Math-46k-8192) and data/valid.parquet of
github.com/ElliottYan/LUFFY in a folder luffy/. `report` gives its five benchmarks apart.
The model is their copy of Qwen2.5-Math-7B, with a longer context and a template that opens <think>.
"""

import rl4reason


def get_config() -> rl4reason.Config:
  config = rl4reason.load_config("grpo_math_7b")
  config.model.path = "Elliott/Qwen2.5-Math-7B-16k-think"
  config.data.train, config.data.eval = "luffy/openr1.parquet", "luffy/valid.parquet"
  config.data.max_trace_tokens, config.data.use_system_message = 8192, True
  config.prompt.template = "chat"
  config.reward = rl4reason.CorrectAnswer(after="</think>")
  config.guide, config.mini_batches = rl4reason.Luffy(), 2
  # The authors' policy loss is 64 times ours, so their entropy weight of 0.001, their gradient
  # clip of 1 and Adam's epsilon are scaled to match.
  config.objective = rl4reason.Objective.named("luffy", entropy=0.001 / 64)
  config.optimizer.max_grad_norm, config.optimizer.eps = 1 / 64, 1e-8 / 64
  config.optimizer.weight_decay = 0.01
  # The paper samples at temperature 0.6, and averages 32 responses for AIME and AMC. The file holds
  # each of those problems 8 and 4 times, so this draws 64 and 32.
  config.evaluation.k, config.evaluation.sampling.top_p = 8, 1.0
  return config
