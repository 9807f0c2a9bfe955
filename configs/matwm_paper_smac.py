"""The paper's settings on StarCraft II's 3m. They are the defaults. Never run against the game."""

import rl4reason


def get_config() -> rl4reason.MatwmConfig:
  config = rl4reason.MatwmConfig()
  config.env.name, config.evaluation.final_episodes = "smac:3m", 50
  return config
