"""MATWM on a toy in which two agents must meet. It needs no extra and no download."""

import rl4reason


def get_config() -> rl4reason.MatwmConfig:
  config = rl4reason.MatwmConfig(steps=20, random_env_steps=128, env_steps_per_step=48)
  config.env.name, world, agents = "toy:meeting", config.world, config.actor_critic
  world.latents, world.classes, world.bins, world.bin_limit = 4, 8, 31, 3.0
  world.width, world.teammate_width, world.heads, agents.width = 32, 16, 2, 32
  world.layers = world.teammate_layers = world.coder_layers = world.head_layers = agents.layers = 1
  world.reconstruction_weight = 5.0
  world.optimizer.learning_rate = 5e-3
  config.replay.capacity, config.replay.batch, config.replay.window = 1024, 16, 8
  config.imagination.batch, config.imagination.context, config.imagination.horizon = 64, 2, 3
  agents.discount, agents.entropy = 0.9, 1e-2
  agents.optimizer.learning_rate = 1.5e-3
  config.evaluation.every, config.evaluation.final_episodes = 0, 50
  return config
