"""Melting Pot's substrates, from each player's pixels."""

from typing import Any

import jax
import numpy as np
from meltingpot import substrate

from rl4reason.matwm.config import EnvConfig
from rl4reason.matwm.envs.interface import Env, Outcome, Spec
from rl4reason.runtime.errors import UserError, suggest


class MeltingPot(Env):
  """Wraps a Melting Pot substrate. It takes no seed, and its episodes end only on a timer."""

  def __init__(self, name: str, config: EnvConfig) -> None:
    if name not in substrate.SUBSTRATES:
      raise UserError(f"Melting Pot has no '{name}'. {suggest(name, substrate.SUBSTRATES)}")
    roles = substrate.get_config(name).default_player_roles
    self._env = substrate.build(name, **{"roles": roles} | config.options)
    counts = tuple(int(space.num_values) for space in self._env.action_spec())
    agents = tuple(f"player_{i}" for i in range(len(counts)))
    self.spec = Spec(agents, (config.image_size, config.image_size, 3), counts)
    self._picture: np.ndarray | None = None

  def reset(self, key: jax.Array) -> tuple[None, Outcome]:
    return None, self._outcome(self._env.reset())

  def step(self, key: jax.Array, state: None, actions: Any) -> tuple[None, Outcome]:
    return None, self._outcome(self._env.step(np.asarray(actions).tolist()))

  def render(self, state: None) -> np.ndarray | None:
    return self._picture

  def close(self) -> None:
    self._env.close()

  def _outcome(self, step: Any) -> Outcome:
    self._picture = step.observation[0].get("WORLD.RGB")
    seen = {x: own["RGB"] for x, own in zip(self.spec.agents, step.observation, strict=True)}
    return Outcome(*self.spec.stack(seen, {}), np.array(step.reward, np.float32), step.last())
