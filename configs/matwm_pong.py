"""Cooperative Pong from 25,000 steps of pixels, with networks that are small enough for a CPU."""

import rl4reason


def get_config() -> rl4reason.MatwmConfig:
  config = rl4reason.MatwmConfig(steps=80, env_steps_per_step=300, env_steps_per_update=2)
  config.env.name = "pettingzoo:butterfly/cooperative_pong-v6"
  world, agents = config.world, config.actor_critic
  world.latents, world.classes, world.bins, world.bin_limit = 32, 8, 63, 3.0
  world.width, world.layers, world.heads, world.channels, world.head_layers = 128, 2, 4, 8, 1
  world.teammate_width, world.teammate_layers = 64, 1
  # The ball covers about 6 of the 4,096 pixels.
  world.pixel_loss, world.reconstruction_weight = "weighted_cross_entropy", 0.25
  world.latent_entropy, world.optimizer.b2 = 0.15, 0.99
  config.replay.capacity, config.replay.decay = 25_000, 1.0
  config.replay.batch, config.replay.window = 4, 10
  config.imagination.batch, config.imagination.context, config.imagination.horizon = 16, 3, 5
  agents.width, agents.shared, agents.entropy = 128, True, 8e-3
  agents.discount, agents.return_lambda = 0.95, 0.8
  for optimizer, rate in ((world.optimizer, 2e-3), (agents.optimizer, 4e-4)):
    optimizer.learning_rate, optimizer.schedule, optimizer.decay_steps = rate, "linear", 84
  config.evaluation.every, config.evaluation.final_episodes = 0, 20
  config.checkpoint_every = 20  # The replay takes 0.6 GB.
  return config
