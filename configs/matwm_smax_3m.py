"""MATWM's CPU preset, on SMAX's 3 marines against 3, for 50,000 environment steps."""

import rl4reason


def get_config() -> rl4reason.MatwmConfig:
  config = rl4reason.MatwmConfig(env_steps_per_update=4)
  # A mean taken in symlog space shrinks a rare, large reward, so the one for a win is kept small.
  config.env.name, config.env.reward_scale = "smax:3m", 2.0
  world, agents = config.world, config.actor_critic
  # Many latents of few classes hold a position more finely than 16 x 16 do.
  world.latents, world.classes, world.bins, world.bin_limit = 32, 8, 63, 2.0
  world.width, world.layers, world.heads, world.coder_layers, world.head_layers = 128, 2, 4, 2, 1
  world.teammate_width, world.teammate_layers = 64, 1
  world.reconstruction_weight = 10.0
  config.replay.batch, config.replay.window = 36, 16
  config.imagination.batch, config.imagination.context, config.imagination.horizon = 240, 3, 5
  # With less entropy or larger steps, the team settles on a poor habit before the model is good.
  agents.width, agents.shared, agents.entropy = 128, True, 8e-3
  # In an imagined rollout, most of what follows an action is the teammates' doing.
  agents.discount, agents.return_lambda = 0.9, 0.5
  for optimizer, rate in ((world.optimizer, 3e-3), (agents.optimizer, 4e-4)):
    optimizer.learning_rate, optimizer.schedule, optimizer.decay_steps = rate, "linear", 110
  config.evaluation.every = 20
  return config
