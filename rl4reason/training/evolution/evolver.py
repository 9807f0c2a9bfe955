"""The second half of an ES step: move the weights towards the members that did well."""

import time
from collections.abc import Callable

import jax
import numpy as np

from rl4reason.models.model import Model
from rl4reason.runtime.compiling import Compiled
from rl4reason.runtime.mesh import Tree
from rl4reason.training.config import Config
from rl4reason.training.evolution import noise
from rl4reason.training.evolution.population import Judged
from rl4reason.training.evolution.rule import coefficients


class Evolver:
  """Owns the float32 weights, as a `Learner` does. ES has no other state."""

  def __init__(
    self, model: Model, config: Config, restore: Callable[[Tree], Tree] | None = None
  ) -> None:
    self._config, self._collection = config.es, model.trained_collection
    state = {"weights": model.variables[self._collection]}
    self.state: dict[str, Tree] = restore(state) if restore else state
    self._untrained = model.with_variables(**{self._collection: None})

  @property
  def model(self) -> Model:
    return self._untrained.with_variables(**{self._collection: self.state["weights"]})

  def learn(self, judged: Judged, step: int) -> dict[str, float]:
    started = time.perf_counter()
    if not judged.all_equal:
      self.state["weights"] = jax.block_until_ready(self.moved(judged.seed, judged.fitness))
    return {"seconds_update": time.perf_counter() - started}

  def moved(
    self, seed: np.ndarray, fitness: np.ndarray, run: Callable[..., Tree] = Compiled.__call__
  ) -> Tree:
    """The updated weights, in the memory of the old ones."""
    weights, config = self.state["weights"], self._config
    layout = tuple(x.sharding for x in jax.tree.leaves(weights))
    with jax.set_mesh(self._untrained.mesh):
      return run(
        noise.moved, weights, seed, coefficients(fitness, config), config.noise_rank, layout
      )
