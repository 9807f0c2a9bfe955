"""Fits the range of the reward and value bins to an environment."""

import logging
import math

import numpy as np

from rl4reason.matwm.config import MatwmConfig
from rl4reason.matwm.replay import Steps

_HEADROOM = 4  # A trained team may earn several times as much as a random one.

_log = logging.getLogger(__name__)


def fitted_bin_limit(config: MatwmConfig, steps: Steps) -> float:
  """Returns `world.bin_limit`, or a wider limit if the returns of random play do not fit in it."""
  rewards = config.env.reward_scale * np.asarray(steps.rewards, float)
  discounts = config.actor_critic.discount * np.asarray(steps.continues)
  value, largest = np.zeros(rewards.shape[1]), np.abs(rewards).max()
  # After a time limit, the next episode stands in for the rest of the one that was cut short.
  for reward, discount in zip(rewards[::-1], discounts[::-1], strict=True):
    value = reward + discount * value
    largest = max(largest, np.abs(value).max())
  if math.log1p(largest) <= config.world.bin_limit:
    return config.world.bin_limit
  limit = math.ceil(10 * math.log1p(_HEADROOM * largest)) / 10
  _log.info("Values reach %.3g in random play, so the bins' limit is %g.", largest, limit)
  return limit
