"""VILASR on 4 x 4 mazes, with a small model from scratch that first learns to read. No download."""

from rl4reason.configs import vilasr_mazes

import rl4reason


def get_config() -> rl4reason.Config:
  return vilasr_mazes.get_config(4)
