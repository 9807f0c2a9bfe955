"""JaxMARL's SMAX, against its scripted enemy, and its particle environments."""

import contextlib
import dataclasses
import io
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rl4reason.matwm.config import EnvConfig
from rl4reason.matwm.envs import drawing
from rl4reason.matwm.envs.interface import Env, Outcome, Spec
from rl4reason.runtime.errors import UserError, suggest

with contextlib.redirect_stdout(io.StringIO()):  # It prints as it loads.
  import jaxmarl
  from jaxmarl.environments.smax.smax_env import MAP_NAME_TO_SCENARIO


class _JaxMarl(Env):
  compiles = True

  def __init__(self, env: Any, has_wins: bool) -> None:
    self._env = env
    shapes = {agent: env.observation_space(agent).shape for agent in env.agents}
    spec = Spec.of(shapes, {agent: env.action_space(agent) for agent in env.agents}, None)
    self.spec = dataclasses.replace(spec, has_wins=has_wins)

  def reset(self, key: jax.Array) -> tuple[Any, Outcome]:
    seen, state = self._env.reset(key)
    return state, Outcome(self._stacked(seen), self._legal(state), jnp.zeros(self.spec.size))

  def step(self, key: jax.Array, state: Any, actions: Any) -> tuple[Any, Outcome]:
    moves = dict(zip(self.spec.agents, actions, strict=True))
    seen, state, rewards, done, _ = self._env.step_env(key, state, moves)
    earned = jnp.stack([rewards[agent] for agent in self.spec.agents])
    view = self._stacked(seen), self._legal(state)
    return state, Outcome(*view, earned, done["__all__"], *self._ending(state))

  def _stacked(self, seen: Mapping[str, jax.Array]) -> jax.Array:
    (size,) = self.spec.observation
    return jnp.stack([jnp.pad(seen[x], (0, size - len(seen[x]))) for x in self.spec.agents])

  def _legal(self, state: Any) -> Any:
    return self.spec.exists

  def _ending(self, state: Any) -> tuple[Any, Any]:
    """Returns whether the game could go on, and whether it is won."""
    return True, False


class Smax(_JaxMarl):
  """A map of SMAX, the StarCraft-like battles of JaxMARL."""

  def __init__(self, name: str, config: EnvConfig) -> None:
    if name not in MAP_NAME_TO_SCENARIO:
      raise UserError(f"SMAX has no map '{name}'. {suggest(name, MAP_NAME_TO_SCENARIO)}")
    options = {"scenario": MAP_NAME_TO_SCENARIO[name]} | config.options
    super().__init__(jaxmarl.make("HeuristicEnemySMAX", **options), has_wins=True)

  def health_features(self) -> dict[str, list[int]]:
    env = self._env
    if env.observation_type != "unit_list":
      return {}
    # An observation lists the allies, the enemies and the unit itself. Each begins with its health.
    starts = [len(env.unit_features) * unit for unit in range(env.num_allies + env.num_enemies)]
    allies = env.num_allies - 1
    return {"own": starts[-1:], "allies": starts[:allies], "enemies": starts[allies:-1]}

  def render(self, state: Any) -> np.ndarray:
    """Draws each unit with its health as its area, and a line to the unit that it last aimed at."""
    env, units, allies = self._env, jax.device_get(state.state), self.spec.size
    health = units.unit_health / np.asarray(env.unit_type_health)[units.unit_types]
    discs, shots, places = [], [], units.unit_positions
    for i in np.flatnonzero(units.unit_alive):
      colour = drawing.ALLY if i < allies else drawing.ENEMY
      discs.append((places[i], 0.15 + 0.55 * health[i] ** 0.5, colour))
      if (aim := units.prev_attack_actions[i] - env.num_movement_actions) >= 0:
        shots.append((places[i], places[allies + aim if i < allies else allies - 1 - aim], colour))
    return drawing.draw(0, max(env.map_width, env.map_height), discs, shots)

  def _legal(self, state: Any) -> jax.Array:
    legal = self._env.get_avail_actions(state)
    return jnp.stack([legal[agent] for agent in self.spec.agents]) > 0

  def _ending(self, state: Any) -> tuple[Any, Any]:
    allies, enemies = (x.any() for x in jnp.split(state.state.unit_alive, [self.spec.size]))
    return allies & enemies, allies & ~enemies


class Particles(_JaxMarl):
  """JaxMARL's particle environments, whose episodes end only at their time limit."""

  def __init__(self, name: str, config: EnvConfig) -> None:
    names = [x.removeprefix("MPE_") for x in jaxmarl.registered_envs if x.startswith("MPE_")]
    if name not in names:
      raise UserError(f"JaxMARL's MPE has no '{name}'. {suggest(name, names)}")
    super().__init__(jaxmarl.make(f"MPE_{name}", **config.options), has_wins=False)

  def render(self, state: Any) -> np.ndarray:
    places = np.asarray(state.p_pos)
    colours = [drawing.ALLY if i < self.spec.size else drawing.GOAL for i in range(len(places))]
    return drawing.draw(-1.5, 1.5, zip(places, np.asarray(self._env.rad), colours, strict=True))
