"""The CPU preset on JaxMARL's simple_spread: 3 agents cover 3 landmarks."""

import rl4reason


def get_config() -> rl4reason.MatwmConfig:
  config = rl4reason.load_config("matwm_smax_3m", rl4reason.MatwmConfig)
  config.env.name, config.env.reward_scale = "mpe:simple_spread_v3", 1.0
  # An action moves an agent only a little, so the latent must hold positions finely.
  world = config.world
  world.latents, world.classes, world.coder_layers, world.reconstruction_weight = 64, 4, 1, 30.0
  world.bin_limit = 3.5
  config.env_steps_per_update, config.imagination.batch = 5, 120
  config.actor_critic.entropy, config.actor_critic.return_lambda = 2e-3, 0.7
  return config
