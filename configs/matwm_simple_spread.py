"""MATWM on a CPU, on JaxMARL's simple_spread: 3 agents cover 3 landmarks."""

import rl4reason


def get_config() -> rl4reason.MatwmConfig:
  config = rl4reason.load_config("matwm_smax_3m", rl4reason.MatwmConfig)
  config.env.name, config.env.reward_scale = "mpe:simple_spread_v3", 1.0
  world, agents = config.world, config.actor_critic
  # An action moves an agent only a little, so the latent must hold positions finely.
  world.standardise, world.reconstruction_weight, world.bin_limit = False, 30.0, 3.5
  config.imagination.batch = 120
  agents.scale_by, agents.entropy, agents.anneal_entropy = "returns", 2e-3, False
  agents.discount, agents.return_lambda, agents.optimizer.decay_steps = 0.9, 0.7, 110
  return config
