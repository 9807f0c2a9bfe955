"""AdaBack with the settings of its authors' code (arXiv:2506.18110). Not trained here.

It reads the files that grpo_gsm8k does. The number of steps is ours. For the base-7 task, add
--config.data.train.rewrite=base7 --config.data.eval.rewrite=base7.
"""

import rl4reason


def get_config() -> rl4reason.Config:
  config = rl4reason.Config(steps=700, checkpoint_every=25, prompts_per_step=256)
  config.model.path = "meta-llama/Llama-3.2-1B"
  config.data.train, config.data.eval = "gsm8k/train.jsonl", "gsm8k/test.jsonl"
  config.prompt.template = "Question: {question}\nAnswer:\n"
  config.sampling.max_new_tokens = 1024
  config.reward = rl4reason.CorrectAnswer("####")
  config.guide = rl4reason.AdaBack(unaided_share=0.15)
  config.objective = rl4reason.Objective(normalisation="token", kl=0.001)
  return config
