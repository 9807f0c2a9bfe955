"""MATWM's CPU preset on SMAX's 2 stalkers and 3 zealots a side, for 50,000 environment steps."""

import rl4reason


def get_config() -> rl4reason.MatwmConfig:
  config = rl4reason.load_config("matwm_smax_3m", rl4reason.MatwmConfig)
  config.env.name = "smax:2s3z"
  return config
