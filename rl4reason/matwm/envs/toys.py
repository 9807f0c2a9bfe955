"""The environments that need no package, by name."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rl4reason.matwm.config import EnvConfig
from rl4reason.matwm.envs import drawing
from rl4reason.matwm.envs.interface import Env, Outcome, Spec
from rl4reason.runtime.errors import UserError, suggest

_CELLS, _TIME_LIMIT = 5, 6

_DOORS, _STEPS = 4, 6


class Meeting(Env):
  """A toy in which agents walk along a row of cells to meet at a mark that they all see.

  Each step costs the team a tenth of its mean distance from the mark, and a win earns 1.
  """

  compiles = True

  def __init__(self, agents: int = 2) -> None:
    self.spec = _spec(agents)

  def reset(self, key: jax.Array) -> tuple[Any, Outcome]:
    drawn = jax.random.randint(key, (self.spec.size + 1,), 0, _CELLS)
    state = {"cells": drawn[1:], "mark": drawn[0], "time": jnp.int32(0)}
    return state, Outcome(*_view(state), jnp.zeros(self.spec.size))

  def step(self, key: jax.Array, state: Any, actions: Any) -> tuple[Any, Outcome]:
    state = state | {"cells": state["cells"] + actions - 1, "time": state["time"] + 1}
    distance = jnp.abs(state["cells"] - state["mark"]).mean()
    won = distance == 0
    rewards = jnp.full(self.spec.size, won - 0.1 * distance)
    return state, Outcome(*_view(state), rewards, won | (state["time"] >= _TIME_LIMIT), ~won, won)

  def render(self, state: Any) -> np.ndarray:
    rows = np.linspace(0, _CELLS - 1, self.spec.size + 2)[1:-1]
    marks = [((state["mark"], row), 0.4, drawing.GOAL) for row in rows]
    agents = [(at, 0.25, drawing.ALLY) for at in zip(state["cells"], rows, strict=True)]
    return drawing.draw(-0.5, _CELLS - 0.5, marks + agents)


def _spec(agents: int) -> Spec:
  if not isinstance(agents, int) or agents < 1:
    raise ValueError("agents must be a whole number, at least 1.")
  return Spec(tuple(f"agent_{i}" for i in range(agents)), (2 * _CELLS,), (3,) * agents, True)


def _view(state: Any) -> tuple[jax.Array, jax.Array]:
  cells = state["cells"]
  places = jnp.stack([cells, jnp.full_like(cells, state["mark"])], 1)
  after = cells[:, None] + np.array([-1, 0, 1])
  return jax.nn.one_hot(places, _CELLS).reshape(len(cells), -1), (after >= 0) & (after < _CELLS)


class Following(Env):
  """Both agents push one of four doors at each step, and only the leader knows which is right.

  The follower glimpses the leader's last push, but with the chance `noise` it sees a random door
  instead. So it does best by weighing all that it has seen. The team earns a half if the leader is
  right, and a half more if the follower is too. It wins if both are right at the last step.
  """

  compiles = True

  def __init__(self, noise: float = 0.5) -> None:
    if not 0 <= noise <= 1:
      raise ValueError("noise must be from 0 to 1.")
    self._noise = float(noise)
    self.spec = Spec(("leader", "follower"), (_DOORS + 2,), (_DOORS, _DOORS), True)

  def reset(self, key: jax.Array) -> tuple[Any, Outcome]:
    state = {"door": jax.random.randint(key, (), 0, _DOORS), "time": jnp.int32(0)}
    return state, Outcome(*self._view(state, glimpse=-1), jnp.zeros(2))

  def step(self, key: jax.Array, state: Any, actions: Any) -> tuple[Any, Outcome]:
    noise_key, door_key = jax.random.split(key)
    is_noise = jax.random.bernoulli(noise_key, self._noise)
    glimpse = jnp.where(is_noise, jax.random.randint(door_key, (), 0, _DOORS), actions[0])
    is_right = actions == state["door"]
    rewards = jnp.full(2, 0.5 * is_right[0] + 0.5 * is_right.all())
    state = state | {"time": state["time"] + 1}
    over = state["time"] >= _STEPS
    return state, Outcome(*self._view(state, glimpse), rewards, over, True, over & is_right.all())

  def _view(self, state: Any, glimpse: Any) -> tuple[jax.Array, np.ndarray]:
    """Returns each agent's view of a door and of its own identity, and the legal actions."""
    doors = jax.nn.one_hot(jnp.stack([state["door"], glimpse]), _DOORS)
    return jnp.concatenate([doors, np.eye(2)], 1), self.spec.exists


_TOYS: dict[str, Callable[..., Env]] = {"meeting": Meeting, "following": Following}


def make_toy(name: str, config: EnvConfig) -> Env:
  """Returns the environment toy:`name`."""
  if name not in _TOYS:
    raise UserError(f"There is no toy:{name}. {suggest(name, _TOYS)}")
  return _TOYS[name](**config.options)
