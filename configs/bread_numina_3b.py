"""BREAD on NuminaMath-CoT (arXiv:2506.17211). Not trained here.

The model, the group size, the episodes and the search for the shortest hint follow summaries of the
paper. The other settings are unconfirmed. Put the Parquet files of the hub's AI-MO/NuminaMath-CoT
in numina/train/ and numina/test/.
"""

import rl4reason


def get_config() -> rl4reason.Config:
  config = rl4reason.Config(steps=300, checkpoint_every=10, prompts_per_step=256)
  config.model.path = "Qwen/Qwen2.5-3B-Instruct"
  config.model.remat = True
  config.data.train, config.data.eval = "numina/train", "numina/test"
  config.data.max_prompt_tokens = 2048
  config.prompt.instruction = "\nEnd with the final answer in \\boxed{}."
  config.sampling.max_new_tokens = 4096
  config.micro_batch_tokens = 8192
  config.guide = rl4reason.Bread(search="shortest")
  config.objective = rl4reason.Objective(normalisation="token", kl=0.001)
  return config
