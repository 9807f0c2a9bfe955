"""The sampler's weights for some members of a population. The model's own are only read."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from rl4reason.models.decoder import Variables
from rl4reason.models.model import Model
from rl4reason.models.unrolling import Part, Unrolled, gathered, of_one_layer, split, unroll
from rl4reason.runtime.compiling import Compiled, compiled
from rl4reason.runtime.mesh import RULES, Tree, constrain, shard_count
from rl4reason.sampling.packing import bucket
from rl4reason.training.evolution import noise
from rl4reason.training.evolution.rule import EvolutionConfig


def weights_of(
  members: np.ndarray,
  model: Model,
  seed: np.ndarray,
  config: EvolutionConfig,
  run: Callable[..., Tree] = Compiled.__call__,
) -> Unrolled:
  """Full noise takes a member for each data shard, and low-rank noise one for each row.

  `run` calls a program. A `AotCompiler` in its place gives shapes from shapes.
  """
  with jax.set_mesh(model.mesh):
    return (_adapted if config.noise_rank else _copies)(members, model, seed, config, run)


def _copies(
  members: np.ndarray, model: Model, seed: np.ndarray, config: EvolutionConfig, run: Any
) -> Unrolled:
  """A perturbed copy on each data shard, split over the `tensor` axis."""
  varied = len(members) > 1

  def place(x: jax.Array, stacked: bool) -> NamedSharding:
    spec = gathered(of_one_layer(x.sharding) if stacked else x.sharding).spec
    return NamedSharding(model.mesh, PartitionSpec(*[RULES["batch"]] * varied, *spec))

  def parts(variables: Variables, layers: Any) -> list[Part]:
    layout = tuple(place(x, layers is not None) for x in jax.tree.leaves(variables))
    fixed = model.trained_collection, model.decoder.dtype, layout
    perturbed = functools.partial(
      run, _perturbed, *fixed, variables, seed, *config.noise_of(members)
    )
    return [Part(perturbed(i), "shard" if varied else None) for i in layers or [None]]

  outside, stacked = split(model.variables)
  return Unrolled(parts(outside, None)[0], parts(stacked, range(model.decoder.arch.layers)))


def _adapted(
  members: np.ndarray, model: Model, seed: np.ndarray, config: EvolutionConfig, run: Any
) -> Unrolled:
  """The weights as they are, with factors for each row. Row i is on shard i mod B."""
  shards = shard_count(model.mesh, "batch")
  rows = bucket(-(-len(members) // shards), 1)
  seated = np.resize(members, (rows, shards)).T
  stacks = model.variables["params"]["layers"].items()
  shapes = tuple(
    (name, x["weight"].shape[1:]) for name, x in stacks if noise.is_matrix(x["weight"])
  )
  fixed = shapes, config.noise_rank, model.decoder.dtype
  factors = functools.partial(run, _factors, *fixed, seed, *config.noise_of(seated))
  outside, layers = unroll(model.decoder, model.variables, model.mesh)
  return Unrolled(
    outside, [Part(x.variables | {"lora": factors(i)}, "row") for i, x in enumerate(layers)]
  )


@compiled(static_argnums=(0, 1, 2))
def _perturbed(
  trained: str,
  dtype: str,
  layout: tuple[NamedSharding, ...],
  variables: Variables,
  seed: jax.Array,
  directions: jax.Array,
  distances: jax.Array,
  layer: Any,
) -> Variables:
  def copies(path: noise.Path, x: jax.Array, sharding: NamedSharding) -> jax.Array:
    x = x if layer is None else jax.lax.dynamic_index_in_dim(x, layer, keepdims=False)

    def copy(direction: jax.Array, distance: jax.Array) -> jax.Array:
      if path[0].key != trained:
        return x.astype(dtype)
      at = noise.OUTSIDE if layer is None else layer
      return (x + distance * noise.normal(seed, direction, path[1:], at, x.shape)).astype(dtype)

    alone = len(directions) == 1
    y = copy(directions[0], distances[0]) if alone else jax.vmap(copy)(directions, distances)
    return jax.lax.with_sharding_constraint(y, sharding)

  shardings = jax.tree.unflatten(jax.tree.structure(variables), layout)
  return jax.tree.map_with_path(copies, variables, shardings)


@compiled(static_argnums=(0, 1, 2))
def _factors(
  shapes: tuple[tuple[str, tuple[int, ...]], ...],
  rank: int,
  dtype: str,
  seed: jax.Array,
  directions: jax.Array,
  distances: jax.Array,
  layer: jax.Array,
) -> Tree:
  def of_row(direction: jax.Array, distance: jax.Array) -> Tree:
    found = {}
    for name, shape in shapes:
      path = tuple(map(jax.tree_util.DictKey, (name, "weight")))
      pair = noise.factors(seed, direction, path, layer, shape, rank)
      found[name] = pair | {"b": distance * pair["b"]}
    return found

  rows = jax.vmap(jax.vmap(of_row))(directions, distances)
  return jax.tree.map(lambda x: constrain(x.astype(dtype), "batch"), rows)
