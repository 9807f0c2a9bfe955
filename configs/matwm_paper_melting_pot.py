"""The paper's settings on Melting Pot's repeated pure coordination game, from pixels."""

import rl4reason


def get_config() -> rl4reason.MatwmConfig:
  config = rl4reason.load_config("matwm_paper_pong", rl4reason.MatwmConfig)
  config.env.name = "meltingpot:pure_coordination_in_the_matrix__repeated"
  return config
