"""MATWM's CPU preset, on SMAX's 3 marines against 3, for 50,000 environment steps."""

import rl4reason


def get_config() -> rl4reason.MatwmConfig:
  config = rl4reason.MatwmConfig(env_steps_per_update=4)
  config.env.name, config.env.reward_scale = "smax:3m", 10.0
  world, agents = config.world, config.actor_critic
  world.latents, world.classes, world.bins, world.bin_limit = 16, 16, 63, 5.0
  world.width, world.heads, world.coder_layers, world.head_layers = 128, 4, 2, 1
  world.teammate_width, world.teammate_layers = 64, 1
  world.reconstruction_weight = 10.0
  world.optimizer.learning_rate = 1e-3
  config.replay.batch, config.replay.window = 24, 16
  config.imagination.batch, config.imagination.context, config.imagination.horizon = 96, 4, 8
  agents.width, agents.shared, agents.entropy = 128, True, 3e-3
  return config
