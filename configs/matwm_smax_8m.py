"""MATWM's CPU preset on SMAX's 8 marines against 8, for 50,000 environment steps."""

import rl4reason


def get_config() -> rl4reason.MatwmConfig:
  config = rl4reason.load_config("matwm_smax_3m", rl4reason.MatwmConfig)
  config.env.name = "smax:8m"
  return config
