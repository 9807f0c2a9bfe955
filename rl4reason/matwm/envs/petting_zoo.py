"""Any PettingZoo parallel environment with discrete actions."""

import dataclasses
import importlib
import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import pettingzoo

from rl4reason.matwm.config import EnvConfig
from rl4reason.matwm.envs.interface import (
  Env,
  Outcome,
  Spec,
  layout_of,
  seed_of,
  unwrapped,
  width_of,
)
from rl4reason.runtime.errors import UserError, suggest

_WIN_KEYS = ("won", "battle_won", "is_success")  # In the infos of an episode's last step.


class PettingZoo(Env):
  """Wraps a PettingZoo parallel environment.

  An episode ends when no agent is left. The critic bootstraps if any of the last agents was
  truncated rather than terminated.
  """

  def __init__(self, name: str, config: EnvConfig) -> None:
    self._config, self._name = config, name
    self._env = env = self._made()
    if not isinstance(env, pettingzoo.ParallelEnv):
      raise UserError(
        f"env.name gave a {type(env).__name__}, not a PettingZoo ParallelEnv. "
        "pettingzoo.utils.aec_to_parallel converts most others."
      )
    if not hasattr(env, "possible_agents"):
      raise UserError("MATWM must know the whole team: give the environment possible_agents.")
    seen = {x: unwrapped(env.observation_space(x))[0] for x in env.possible_agents}
    spaces = {agent: env.action_space(agent) for agent in seen}
    if all(type(space).__name__ == "Box" for space in seen.values()):
      pixels = all(_is_image(space) for space in seen.values())
      shapes = {agent: space.shape for agent, space in seen.items()}
      self.spec = Spec.of(shapes, spaces, config.image_size if pixels else None)
    else:
      layouts = {agent: layout_of(env.observation_space(agent)) for agent in seen}
      spec = Spec.of({agent: (width_of(x),) for agent, x in layouts.items()}, spaces, None)
      self.spec = dataclasses.replace(spec, layouts=tuple(map(json.dumps, layouts.values())))
    if any(space.start for space in spaces.values()):
      raise UserError("MATWM needs actions that are numbered from 0.")

  def reset(self, key: jax.Array) -> tuple[None, Outcome]:
    seen, infos = self._env.reset(seed=seed_of(key))
    return None, Outcome(*self._view(seen, infos), np.zeros(self.spec.size, np.float32))

  def step(self, key: jax.Array, state: None, actions: Any) -> tuple[None, Outcome]:
    moves = dict(zip(self.spec.agents, np.asarray(actions).tolist(), strict=True))
    seen, rewards, ended, cut, infos = self._env.step({x: moves[x] for x in self._env.agents})
    earned = np.array([rewards.get(agent, 0) for agent in self.spec.agents], np.float32)
    over = not self._env.agents
    continues = not over or any(cut[agent] and not ended[agent] for agent in cut)
    reports = [infos, *(x for x in infos.values() if isinstance(x, Mapping))]
    verdicts = [x[key] for x in reports for key in _WIN_KEYS if key in x]
    if verdicts and not self.spec.has_wins:
      self.spec = dataclasses.replace(self.spec, has_wins=True)
    return None, Outcome(*self._view(seen, infos), earned, over, continues, any(verdicts))

  def render(self, state: None) -> np.ndarray | None:
    shows = getattr(self._env, "render_mode", None) == "rgb_array"
    return self._env.render() if shows else None

  def close(self) -> None:
    self._env.close()

  def _made(self) -> Any:
    config, name = self._config, self._name
    if callable(config.name):
      return config.name(**config.options)
    if name.startswith("mpe/"):
      importlib.import_module("mpe2")  # Registers its environments.
    if name not in (known := pettingzoo.parallel_registry):
      raise UserError(f"PettingZoo has no '{name}'. {suggest(name, known)}")
    try:
      return pettingzoo.make("parallel", name, **{"render_mode": "rgb_array"} | config.options)
    except pettingzoo.env_registry.exceptions.FailedToImport as error:
      raise UserError(str(error)) from error

  def _view(
    self, seen: Mapping[str, Any], infos: Mapping[str, Any]
  ) -> tuple[np.ndarray, np.ndarray]:
    # Other keys, such as "common", may hold anything.
    legal = {x: infos.get(x, {}).get("action_mask") for x in self._env.agents}
    return self.spec.stack({x: seen[x] for x in self._env.agents if x in seen}, legal)


def _is_image(space: Any) -> bool:
  return space.dtype == np.uint8 and space.shape[2:] in ((1,), (3,))
