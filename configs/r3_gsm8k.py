"""R3, the reverse curriculum, as published (arXiv:2402.05808): SFT, then PPO. Not trained here.

It reads the files that grpo_gsm8k does. The steps are 2 epochs of SFT and 10 of the mixed data.
"""

import rl4reason

_SFT = {"method": "sft", "prompts_per_step": 256, "epochs": 1, "optimizer.learning_rate": 2e-5}


def get_config() -> rl4reason.Config:
  config = rl4reason.Config(steps=11_680, checkpoint_every=200, prompts_per_step=32, epochs=2)
  config.stages = [rl4reason.Stage("sft", dict(_SFT), steps=58), rl4reason.Stage("rl")]
  config.model.path = "meta-llama/Llama-2-7b-hf"
  config.model.remat = True
  config.data.train, config.data.eval = "gsm8k/train.jsonl", "gsm8k/test.jsonl"
  config.data.max_prompt_tokens, config.sampling.max_new_tokens = 316, 384  # 700 in all.
  config.prompt.template = "Carry out this task.\n\n### Instruction:\n{question}\n\n### Response: "
  config.reward = rl4reason.PartialCredit()
  config.guide, config.samples_per_prompt = rl4reason.ReverseCurriculum(), 1
  config.objective = rl4reason.Objective.named("ppo", kl=0.05, value_weight=5.0)
  config.optimizer.learning_rate = 3e-7
  config.evaluation.every = 1168
  return config
