"""Small MATWM configs, and PettingZoo games whose every step is known."""

import gymnasium
import numpy as np
import pettingzoo

import rl4reason
from rl4reason.runtime import settings


def config(**changes):
  """A few short steps of matwm_tiny on one device. In keys, "__" stands for a dot."""
  result = rl4reason.load_config("matwm_tiny")
  small = {"steps": 3, "env_steps_per_step": 8, "env_steps_per_update": 2, "mesh__fsdp": 1}
  small |= {"evaluation__final_episodes": 5, "logging__tensorboard": False} | changes
  settings.override(result, {key.replace("__", "."): value for key, value in small.items()})
  return result


class Relay(pettingzoo.ParallelEnv):
  """`short` leaves after 2 steps and `long` after 4. They differ in observations and in actions."""

  possible_agents = ("short", "long")

  def __init__(self, times_out=False, reward=1.0):
    self.times_out, self.reward = times_out, reward

  def observation_space(self, agent):
    seen = gymnasium.spaces.Box(0, 9, (1 if agent == "short" else 2,))
    mask = gymnasium.spaces.MultiBinary(3)
    return seen if agent == "short" else gymnasium.spaces.Dict(observation=seen, action_mask=mask)

  def action_space(self, agent):
    return gymnasium.spaces.Discrete(2 if agent == "short" else 3)

  def reset(self, seed=None, options=None):
    self.agents, self.time = list(self.possible_agents), 0
    return self.seen(), {"common": 0}

  def step(self, actions):
    assert set(actions) == set(self.agents) and actions["long"] != 0 and actions.get("short") != 2
    self.time += 1
    seen, left = self.seen(), {x: self.time == (2 if x == "short" else 4) for x in self.agents}
    cut = {x: left[x] and x == "long" and self.times_out for x in left}
    self.agents = [x for x in left if not left[x]]
    ended = {x: left[x] and not cut[x] for x in left}
    return seen, dict.fromkeys(left, self.reward), ended, cut, {x: {} for x in left}

  def seen(self):
    long = {"observation": np.full(2, self.time + 1.0), "action_mask": np.array([0, 1, 1])}
    return {x: np.array([self.time + 1.0]) if x == "short" else long for x in self.agents}
