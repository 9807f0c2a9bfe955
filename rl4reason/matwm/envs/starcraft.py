"""StarCraft II through SMAC. Written to its API, and never run against the game."""

from typing import Any

import jax
import numpy as np
from smac.env import StarCraft2Env

from rl4reason.matwm.config import EnvConfig
from rl4reason.matwm.envs.interface import Env, Outcome, Spec


class StarCraft(Env):
  """Wraps a StarCraft II map of SMAC, which takes its seed once, from `env.options`."""

  def __init__(self, name: str, config: EnvConfig) -> None:
    # Only a continuing episode says whether it ended because time ran out.
    self._env = StarCraft2Env(map_name=name, **config.options | {"continuing_episode": True})
    info = self._env.get_env_info()
    agents = tuple(f"ally_{i}" for i in range(info["n_agents"]))
    self.spec = Spec(agents, (info["obs_shape"],), (info["n_actions"],) * len(agents), True)

  def reset(self, key: jax.Array) -> tuple[None, Outcome]:
    self._env.reset()
    return None, Outcome(*self._view(), np.zeros(self.spec.size, np.float32))

  def step(self, key: jax.Array, state: None, actions: Any) -> tuple[None, Outcome]:
    reward, over, info = self._env.step(np.asarray(actions).tolist())
    # A crash of the game leaves no info, and is no more a true end than a time limit is.
    continues = not over or not info or bool(info.get("episode_limit"))
    rewards = np.full(self.spec.size, reward, np.float32)
    return None, Outcome(*self._view(), rewards, over, continues, info.get("battle_won", False))

  def close(self) -> None:
    self._env.close()

  def _view(self) -> tuple[np.ndarray, np.ndarray]:
    parts = self._env.get_obs(), self._env.get_avail_actions()
    return self.spec.stack(*(dict(zip(self.spec.agents, x, strict=True)) for x in parts))
