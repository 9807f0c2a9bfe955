"""Builds the sampler's weights for members of an ES population, leaving the model's unchanged.

Axis letters are those of `runtime/arrays.py`.
"""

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
  """Returns the sampler's weights, perturbed for several members at once.

  Args:
    members: indices into the population. Full-parameter noise takes one member for each data shard,
      or a single one for all. Low-rank noise takes one member for each row of the batch.
    model: the unperturbed model.
    seed: the step's noise seed, from `noise.seed_of`.
    config: the ES settings.
    run: calls a compiled function. With an `AotCompiler`, abstract weights give an abstract result.
  """
  with jax.set_mesh(model.mesh):
    return (_low_rank_weights if config.noise_rank else _full_rank_weights)(
      members, model, seed, config, run
    )


def _full_rank_weights(
  members: np.ndarray, model: Model, seed: np.ndarray, config: EvolutionConfig, run: Any
) -> Unrolled:
  """Returns a perturbed copy of the weights for each data shard, split over the `tensor` axis."""
  varied = len(members) > 1

  def sharding_of(x: jax.Array, stacked: bool) -> NamedSharding:
    spec = gathered(of_one_layer(x.sharding) if stacked else x.sharding).spec
    return NamedSharding(model.mesh, PartitionSpec(*[RULES["batch"]] * varied, *spec))

  def parts(variables: Variables, layers: Any) -> list[Part]:
    layout = tuple(sharding_of(x, layers is not None) for x in jax.tree.leaves(variables))
    static_args = model.trained_collection, model.decoder.dtype, layout
    perturbed = functools.partial(
      run, _perturbed, *static_args, variables, seed, *config.noise_of(members)
    )
    return [Part(perturbed(i), "shard" if varied else None) for i in layers or [None]]

  outside, stacked = split(model.variables)
  return Unrolled(parts(outside, None)[0], parts(stacked, range(model.decoder.arch.layers)))


def _low_rank_weights(
  members: np.ndarray, model: Model, seed: np.ndarray, config: EvolutionConfig, run: Any
) -> Unrolled:
  """Returns the unperturbed weights, with each row's low-rank noise as a LoRA adapter.

  Row i is on data shard i mod B.
  """
  shards = shard_count(model.mesh, "batch")
  rows = bucket(-(-len(members) // shards), 1)
  members_by_shard = np.resize(members, (rows, shards)).T
  stacks = model.variables["params"]["layers"].items()
  shapes = tuple(
    (name, x["weight"].shape[1:]) for name, x in stacks if noise.is_matrix(x["weight"])
  )
  static_args = shapes, config.noise_rank, model.decoder.dtype
  factors = functools.partial(run, _factors, *static_args, seed, *config.noise_of(members_by_shard))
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
  scales: jax.Array,
  layer: Any,
) -> Variables:
  """Returns `variables` in `dtype`, with each member's noise added to the `trained` collection.

  `directions` and `scales` are [B], and the results have a leading axis B unless it would be 1.
  `layer` selects one layer of stacked variables, and is None for those outside the layers.
  """

  def copies(path: noise.Path, x: jax.Array, sharding: NamedSharding) -> jax.Array:
    x = x if layer is None else jax.lax.dynamic_index_in_dim(x, layer, keepdims=False)

    def copy(direction: jax.Array, scale: jax.Array) -> jax.Array:
      if path[0].key != trained:
        return x.astype(dtype)
      layer_index = noise.OUTSIDE if layer is None else layer
      return (x + scale * noise.normal(seed, direction, path[1:], layer_index, x.shape)).astype(
        dtype
      )

    alone = len(directions) == 1
    y = copy(directions[0], scales[0]) if alone else jax.vmap(copy)(directions, scales)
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
  scales: jax.Array,
  layer: jax.Array,
) -> Tree:
  """Returns one layer's low-rank noise as LoRA adapters, given `directions` and `scales` [B, N].

  Each matrix that `shapes` names gets {"a": [B, N, rank, in], "b": [B, N, out, rank]}.
  """

  def row_adapters(direction: jax.Array, scale: jax.Array) -> Tree:
    adapters = {}
    for name, shape in shapes:
      path = tuple(map(jax.tree_util.DictKey, (name, "weight")))
      pair = noise.factors(seed, direction, path, layer, shape, rank)
      adapters[name] = pair | {"b": scale * pair["b"]}
    return adapters

  rows = jax.vmap(jax.vmap(row_adapters))(directions, scales)
  return jax.tree.map(lambda x: constrain(x.astype(dtype), "batch"), rows)
