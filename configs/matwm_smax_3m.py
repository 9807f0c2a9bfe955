"""MATWM's CPU preset, on SMAX's 3 marines against 3, for 50,000 environment steps."""

import rl4reason


def get_config() -> rl4reason.MatwmConfig:
  config = rl4reason.MatwmConfig(env_steps_per_update=5)
  # A mean taken in symlog space shrinks a rare, large reward, so the one for a win is kept small.
  config.env.name, config.env.reward_scale = "smax:3m", 3.0
  world, agents = config.world, config.actor_critic
  # Many latents of few classes hold a position or a unit's health more finely than 16 x 16 do.
  world.latents, world.classes, world.bins, world.bin_limit = 64, 4, 63, 2.0
  world.width, world.layers, world.heads, world.coder_layers, world.head_layers = 128, 2, 4, 1, 1
  world.teammate_width, world.teammate_layers = 64, 1
  world.standardise, world.reconstruction_weight = True, 3.0
  config.replay.batch, config.replay.window = 36, 16
  config.imagination.batch, config.imagination.context, config.imagination.horizon = 240, 3, 5
  agents.width, agents.shared = 128, True
  # One shot is worth several times as much on 3m as on 2s3z, so advantages set their own scale.
  agents.scale_by = "advantages"
  # With less entropy at first, the team settles on a poor habit before the model is good.
  agents.entropy, agents.anneal_entropy = 0.045, True
  # In an imagined rollout, most of what follows an action is the teammates' doing.
  agents.discount, agents.return_lambda = 0.95, 0.5
  for optimizer, rate, steps in ((world.optimizer, 3e-3, 110), (agents.optimizer, 4e-4, 104)):
    optimizer.learning_rate, optimizer.schedule, optimizer.decay_steps = rate, "linear", steps
  config.evaluation.every = 20
  return config
