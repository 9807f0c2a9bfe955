"""Cooperative Pong from pixels, small enough for a CPU. That is too small to learn to play."""

import rl4reason


def get_config() -> rl4reason.MatwmConfig:
  config = rl4reason.load_config("matwm_smax_3m", rl4reason.MatwmConfig)
  config.env.name, config.env.reward_scale = "pettingzoo:butterfly/cooperative_pong-v6", 1.0
  config.steps, config.env_steps_per_step, config.replay.capacity = 30, 200, 7000
  config.world.channels, config.world.reconstruction_weight, config.world.bin_limit = 8, 1.0, 3.0
  config.world.standardise = True  # Nearly all pixels are black.
  config.env_steps_per_update, config.replay.batch, config.imagination.batch = 10, 4, 16
  config.world.optimizer.decay_steps = config.actor_critic.optimizer.decay_steps = 34
  config.evaluation.every, config.evaluation.final_episodes = 0, 20
  return config
