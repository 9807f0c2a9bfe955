"""The paper's settings on PettingZoo's Cooperative Pong, from pixels."""

import rl4reason


def get_config() -> rl4reason.MatwmConfig:
  config = rl4reason.MatwmConfig()
  config.env.name = "pettingzoo:butterfly/cooperative_pong-v6"
  config.evaluation.episodes, config.evaluation.final_episodes = 10, 50
  return config
