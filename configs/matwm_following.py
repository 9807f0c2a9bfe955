"""MATWM on a toy in which a follower must infer a leader's intent. It needs no extra."""

import rl4reason


def get_config() -> rl4reason.MatwmConfig:
  config = rl4reason.load_config("matwm_tiny", rl4reason.MatwmConfig)
  config.env.name, config.env_steps_per_step, config.env_steps_per_update = "toy:following", 200, 4
  config.random_env_steps, config.replay.capacity, config.replay.window = 256, 8192, 12
  config.replay.decay = 0.998  # The paper's, scaled to a run that is a twelfth as long.
  config.imagination.context, config.imagination.horizon = 5, 2
  config.actor_critic.discount, config.actor_critic.entropy = 0.5, 0.08
  config.evaluation.final_episodes = 400
  return config
