"""The paper's StarCraft settings on SMAX, whose rewards are scaled up to SMAC's 20 for a win."""

import rl4reason


def get_config() -> rl4reason.MatwmConfig:
  config = rl4reason.load_config("matwm_paper_smac", rl4reason.MatwmConfig)
  config.env.name, config.env.reward_scale = "smax:3m", 10.0
  return config
