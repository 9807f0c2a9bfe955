"""MATWM on a PettingZoo environment of your own: `rl4reason train --config=this_file.py`."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

import rl4reason

DOORS, STEPS = 3, 4


class Doors(ParallelEnv):
  """Each step, a light shows over one door. The team scores if both agents push that door."""

  possible_agents = ("left", "right")

  def observation_space(self, agent: str) -> spaces.Space:
    return spaces.Dict(light=spaces.Discrete(DOORS), time_left=spaces.Box(0, 1, (1,)))

  def action_space(self, agent: str) -> spaces.Space:
    return spaces.Discrete(DOORS)

  def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
    self.agents, self.rng = list(self.possible_agents), np.random.default_rng(seed)
    self.time = self.opened = 0
    return self.light_a_door(), {}

  def step(self, actions: dict[str, int]) -> tuple[dict, dict, dict, dict, dict]:
    opens = all(action == self.light for action in actions.values())
    self.time, self.opened = self.time + 1, self.opened + opens
    is_over = self.time == STEPS
    observations, team = self.light_a_door(), self.agents
    self.agents = [] if is_over else team
    infos = {agent: {"won": self.opened == STEPS} for agent in team}  # Gives the win rate.
    rewards = dict.fromkeys(team, float(opens))
    return observations, rewards, dict.fromkeys(team, is_over), dict.fromkeys(team, False), infos

  def light_a_door(self) -> dict:
    self.light = int(self.rng.integers(DOORS))
    seen = {"light": self.light, "time_left": np.array([1 - self.time / STEPS], np.float32)}
    return dict.fromkeys(self.agents, seen)


def get_config() -> rl4reason.MatwmConfig:
  config = rl4reason.load_config("matwm_tiny", rl4reason.MatwmConfig)
  config.env.name, config.random_env_steps = Doors, 512
  # Rewards are immediate, and the agents must keep trying every door.
  config.actor_critic.discount, config.actor_critic.entropy = 0.5, 0.1
  return config
