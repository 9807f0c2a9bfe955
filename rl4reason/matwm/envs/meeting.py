"""A toy that needs no package: the agents walk along a row, and win by meeting at a marked cell."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rl4reason.matwm.envs import drawing
from rl4reason.matwm.envs.interface import Env, Outcome, Spec

_CELLS, _TIME_LIMIT = 5, 6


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
