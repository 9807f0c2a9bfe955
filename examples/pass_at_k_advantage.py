"""A new method as a config: the advantage of pass@k training (arXiv:2508.10751).

Run it with `rl4reason train --config=examples/pass_at_k_advantage.py --workdir=runs/pass_at_k`.
"""

import functools
import math

import numpy as np

import rl4reason


def pass_at_k_advantage(rewards: np.ndarray, k: int) -> np.ndarray:
  """Returns each response's mean standardised reward [G] over the k-subsets that contain it.

  A subset earns 1 if any of its responses is right. Rare successes so weigh most, and a problem
  whose every subset is solved has no advantage left.
  """
  size, wrong = len(rewards), int(np.sum(rewards < 1))
  k = min(k, size)
  pass_rate = 1 - math.comb(wrong, k) / math.comb(size, k)
  if pass_rate in (0, 1):
    return np.zeros(size)
  pass_rate_if_wrong = 1 - math.comb(wrong - 1, k - 1) / math.comb(size - 1, k - 1)
  subset_rewards = np.where(rewards >= 1, 1, pass_rate_if_wrong)
  return (subset_rewards - pass_rate) / math.sqrt(pass_rate * (1 - pass_rate))


def get_config() -> rl4reason.Config:
  config = rl4reason.load_config("grpo_tiny")
  config.objective.advantage = functools.partial(pass_at_k_advantage, k=4)
  return config
