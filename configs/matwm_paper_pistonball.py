"""The paper's settings on Pistonball's 20 agents, from pixels. The replay takes 12 GB."""

import rl4reason


def get_config() -> rl4reason.MatwmConfig:
  config = rl4reason.load_config("matwm_paper_pong", rl4reason.MatwmConfig)
  config.env.name, config.env.options = "pettingzoo:butterfly/pistonball-v6", {"continuous": False}
  config.imagination.batch, config.imagination.horizon = 1024, 8
  return config
