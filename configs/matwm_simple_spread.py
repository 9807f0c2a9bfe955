"""The CPU preset on JaxMARL's simple_spread: 3 agents cover 3 landmarks."""

import rl4reason


def get_config() -> rl4reason.MatwmConfig:
  config = rl4reason.load_config("matwm_smax_3m")
  config.env.name, config.env.reward_scale = "mpe:simple_spread_v3", 1.0
  config.actor_critic.discount = 0.9
  return config
