"""The update of evolution strategies, which moves the weights towards the fitter members."""

import dataclasses
import time
from collections.abc import Callable

import jax
import numpy as np

from rl4reason.devices.compiling import Compiled
from rl4reason.devices.mesh import Tree
from rl4reason.learner.state import TrainState
from rl4reason.methods.evolution import noise
from rl4reason.methods.evolution.population import PopulationFitness
from rl4reason.methods.evolution.rule import EvolutionConfig, coefficients


def es_step(
  state: TrainState, population: PopulationFitness, config: EvolutionConfig
) -> tuple[TrainState, dict[str, float]]:
  """Returns the state after one update, and its metrics. `state` is donated."""
  started, weights = time.perf_counter(), state.params[state.collection]
  if np.ptp(population.fitness.reshape(config.teams, -1), axis=1).any():
    weights = updated_weights(weights, population.seed, population.fitness, config)
  params = {state.collection: jax.block_until_ready(weights)}
  state = dataclasses.replace(state, step=state.step + 1, params=params)
  return state, {"seconds_update": time.perf_counter() - started}


def updated_weights(
  weights: Tree,
  seed: np.ndarray,
  fitness: np.ndarray,
  config: EvolutionConfig,
  call: Callable[..., Tree] = Compiled.__call__,
) -> Tree:
  """Returns the new weights, in the old ones' memory. An `AotCompiler` as `call` only compiles."""
  layout = tuple(x.sharding for x in jax.tree.leaves(weights))
  steps = coefficients(fitness, config)
  with jax.set_mesh(layout[0].mesh):
    return call(noise.apply_update, weights, seed, steps, config.noise_rank, layout)
