"""Evolution strategies (arXiv:2509.24372): perturb the weights, and move towards the fitter."""

import dataclasses
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import numpy as np

from rl4reason.collecting.guide import Guide
from rl4reason.devices.compiling import Compiled
from rl4reason.devices.mesh import Tree
from rl4reason.learner.objectives import Objective
from rl4reason.learner.state import TrainState
from rl4reason.methods.evolution import noise
from rl4reason.methods.evolution.members import check_model
from rl4reason.methods.evolution.population import evaluate_population
from rl4reason.methods.evolution.rule import EvolutionConfig, coefficients
from rl4reason.methods.step import Method, StepContext
from rl4reason.rewards.protocol import hooks_of
from rl4reason.runtime.errors import UserError

if TYPE_CHECKING:
  from rl4reason.training.config import Config


def es_step(run: StepContext, state: TrainState) -> tuple[TrainState, dict[str, float]]:
  """Scores a population of perturbed models, and adds their noise in proportion to fitness."""
  es, reward = run.config.es, run.config.reward
  with run.sampling() as settings:
    population = evaluate_population(run.model(state), reward=reward, config=es, **settings)
  responses = run.config.prompts_per_step * es.population // es.teams
  run.record(population.samples, population.metrics, responses)

  started, weights = time.perf_counter(), state.params[state.collection]
  if np.ptp(population.fitness.reshape(es.teams, -1), axis=1).any():
    weights = updated_weights(weights, population.seed, population.fitness, es)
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


def _settle(config: "Config") -> "Config":
  config.es.check(config.prompts_per_step)
  if type(config.guide).observe is not Guide.observe or config.guide.imitation():
    raise UserError(
      "method=es gives every member the same prompts and has no loss, so it cannot use a guide "
      "that adapts to rewards or imitates traces. Set guide to none or r3."
    )
  if hooks_of(config.reward).compares_responses:
    raise UserError("method=es scores each response alone, so it cannot use a GroupReward.")
  if config.es.noise_rank and config.model.lora_rank:
    raise UserError(
      "Low-rank noise updates the weights themselves, which LoRA freezes. "
      "Set es.noise_rank or model.lora_rank to 0."
    )
  return dataclasses.replace(config, samples_per_prompt=1, objective=Objective(), mini_batches=1)


ES = Method(
  es_step, _settle, lambda model, config: check_model(model, config.es), has_gradient=False
)
