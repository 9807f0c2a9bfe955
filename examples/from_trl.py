"""A TRL script as a config: rl4reason train --config=examples/from_trl.py

In TRL it was:

  args = GRPOConfig(
    num_generations=4, per_device_train_batch_size=16, max_completion_length=24, max_steps=20,
    learning_rate=1e-5, lr_scheduler_type="constant", reward_weights=[1.0, 0.5],
  )
  rewards = [accuracy_reward, brevity_reward]
  GRPOTrainer(MODEL, rewards, args, train_dataset=Dataset.from_list(make_rows(64))).train()
"""

from trl_task import accuracy_reward, brevity_reward, make_rows

import rl4reason

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def get_config() -> rl4reason.Config:
  config = rl4reason.Config(steps=20, prompts_per_step=4, samples_per_prompt=4)
  config.model.path, config.data.train = MODEL, make_rows(64)
  config.reward = [rl4reason.trl_reward(accuracy_reward), rl4reason.trl_reward(brevity_reward, 0.5)]
  config.objective = rl4reason.Objective.named("trl")
  config.sampling.max_new_tokens, config.optimizer.learning_rate = 24, 1e-5
  return config
