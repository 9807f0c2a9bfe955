"""Builds the sampler's weights for members of an ES population, leaving the model's unchanged.

Axis letters are those of `devices/arrays.py`.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import NamedSharding, PartitionSpec

from rl4reason.devices.compiling import Compiled, compiled
from rl4reason.devices.mesh import RULES, Tree, constrain, shard_count
from rl4reason.methods.evolution import noise
from rl4reason.methods.evolution.rule import EvolutionConfig
from rl4reason.models.decoder import Variables
from rl4reason.models.model import Model
from rl4reason.models.placement import gathered
from rl4reason.models.precision import as_bits, from_bits, round_weight
from rl4reason.runtime.errors import UserError
from rl4reason.sampling.decoding.weights import Part, SamplerWeights, for_sampling, split


def check_model(model: Model, config: EvolutionConfig) -> None:
  """Refuses a model or a mesh that this kind of noise cannot perturb."""
  if model.decoder.arch.experts and config.noise_rank:
    raise UserError("Low-rank noise would leave this model's experts out. Set es.noise_rank=0.")
  if model.decoder.arch.experts and shard_count(model.mesh, "expert") > 1:
    raise UserError("With method=es, each data shard needs all its experts. Set mesh.expert=1.")


class MemberWeights:
  """The engine's `WeightSource` for a population, whose members are queued in ascending order.

  With full-parameter noise, each data shard holds one member's weights, and takes the next member
  as soon as its own rows have finished. With low-rank noise, each holds the unperturbed weights
  and a table of members' noise as LoRA adapters, so that every row can be another member's.
  """

  def __init__(
    self,
    model: Model,
    seed: np.ndarray,
    config: EvolutionConfig,
    max_rows: int,
    *,
    timing: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    run: Callable[..., Tree] = Compiled.__call__,
  ) -> None:
    """Loads the first members.

    Args:
      model: the unperturbed model.
      seed: the step's noise seed, from `noise.seed_of`.
      config: the ES settings.
      max_rows: the rows that a shard decodes at once.
      timing: makes a context in which the noise is drawn.
      run: calls a compiled function. With an `AotCompiler`, the weights may be only shapes.
    """
    check_model(model, config)
    model.check_trainable()
    self._model, self._seed, self._config = model, seed, config
    self._timing, self._run, self.is_exclusive = timing, run, not config.noise_rank
    self._base = None if self.is_exclusive else split(for_sampling(model))
    # Twice as many adapters as rows, so that a table lasts for at least `max_rows` new members.
    self._size = 1 if self.is_exclusive else min(config.population, 2 * max_rows)
    shards = range(shard_count(model.mesh, "batch"))
    self._rebuild([[min(shard, config.population - 1)] for shard in shards])

  def load(self, members: Sequence[Sequence[int]]) -> tuple[SamplerWeights, list[list[int]]]:
    """Returns the weights for each shard's rows' `members`, and each row's adapter."""
    if any(set(own) - table.keys() for own, table in zip(members, self._tables, strict=True)):
      self._rebuild(members)
    pairs = zip(members, self._tables, strict=True)
    return self.weights, [[table[member] for member in own] for own, table in pairs]

  def _rebuild(self, members: Sequence[Sequence[int]]) -> None:
    """Builds weights for `members`, and fills the tables up with those that come after them."""
    rows, population = [], self._config.population
    for own in members:
      following = (max(own, default=-1) + 1 + np.arange(self._size)) % population
      rows.append(list(dict.fromkeys([*own, *following.tolist()]))[: self._size])
    self._tables = [{member: index for index, member in enumerate(row)} for row in rows]
    self.weights: Any = None  # The old copy must go before the new one is made.
    with self._timing(), jax.set_mesh(self._model.mesh):
      build = self._full_rank if self.is_exclusive else self._low_rank
      outside, stack = jax.block_until_ready(build(np.array(rows)))
      self.weights = SamplerWeights.of(outside, stack, self._model.mesh)

  def _full_rank(self, members: np.ndarray) -> tuple[Part, Part]:
    """Returns a perturbed copy of the weights for each data shard, split over the `tensor` axis."""
    model, varied = self._model, len(members) > 1

    def part(variables: Variables, layers: int | None) -> Part:
      def sharding_of(x: jax.Array) -> NamedSharding:
        spec = list(gathered(x.sharding).spec)[bool(layers) :]
        return NamedSharding(model.mesh, PartitionSpec(*[RULES["batch"]] * varied, *spec))

      layout = tuple(map(sharding_of, jax.tree.leaves(variables)))
      static_args = model.trained_collection, model.decoder.dtype, layout, layers
      args = variables, self._seed, *self._config.noise_of(members[:, 0])
      return Part(self._run(_perturbed, *static_args, *args), "shard" if varied else None)

    outside, stacked = split(model.variables)
    return part(outside, None), part(stacked, len(jax.tree.leaves(stacked)[0]))

  def _low_rank(self, members: np.ndarray) -> tuple[Part, Part]:
    """Returns the unperturbed weights, with the noise of `members` [B, adapters] as LoRA."""
    assert self._base
    (outside, stacked), decoder = self._base, self._model.decoder
    stacks = flatten_dict(stacked["params"]).items()
    shapes = tuple((path, x.shape[1:]) for path, x in stacks if noise.is_matrix(x))
    static_args = shapes, self._config.noise_rank, decoder.dtype, len(jax.tree.leaves(stacked)[0])
    lora = self._run(_factors, *static_args, self._seed, *self._config.noise_of(members))
    return Part(outside), Part(stacked | {"lora": lora}, "row")


@compiled(static_argnums=(0, 1, 2, 3))
def _perturbed(
  trained: str,
  dtype: str,
  layout: tuple[NamedSharding, ...],
  layers: int | None,
  variables: Variables,
  seed: jax.Array,
  directions: jax.Array,
  scales: jax.Array,
) -> Variables:
  """Returns `variables` in `dtype`, with each member's noise added to the `trained` collection.

  `directions` and `scales` are [B], and the results have an axis B unless it would be 1. Stacked
  variables have `layers` before it, and `layout` holds the shardings of one layer's results.
  """

  def copies(layer: Any, path: noise.Path, x: jax.Array, sharding: NamedSharding) -> jax.Array:
    x = x[layer] if layers else x

    def copy(direction: jax.Array, scale: jax.Array) -> jax.Array:
      if path[0].key != trained:
        return round_weight(x, dtype)
      moved = x + scale * noise.normal(seed, direction, path[1:], layer, x.shape)
      return round_weight(moved, dtype)

    alone = len(directions) == 1
    y = copy(directions[0], scales[0]) if alone else jax.vmap(copy)(directions, scales)
    return jax.lax.with_sharding_constraint(y, sharding)

  def of_layer(layer: Any) -> Variables:
    shardings = jax.tree.unflatten(jax.tree.structure(variables), layout)
    return jax.tree.map_with_path(functools.partial(copies, layer), variables, shardings)

  if not layers:
    return of_layer(noise.OUTSIDE)
  stacked = [x.update(spec=PartitionSpec(None, *x.spec)) for x in layout]
  shardings = jax.tree.unflatten(jax.tree.structure(variables), stacked)
  return jax.lax.with_sharding_constraint(_stack(of_layer, layers), shardings)


@compiled(static_argnums=(0, 1, 2, 3))
def _factors(
  shapes: tuple[tuple[tuple[str, ...], tuple[int, ...]], ...],
  rank: int,
  dtype: str,
  layers: int,
  seed: jax.Array,
  directions: jax.Array,
  scales: jax.Array,
) -> Tree:
  """Returns low-rank noise as LoRA adapters, given `directions` and `scales` [B, adapters].

  Each matrix that `shapes` names gets "a" [L, B, adapters, rank, in] and "b" [..., out, rank].
  """

  def adapters(layer: jax.Array, direction: jax.Array, scale: jax.Array) -> Tree:
    pairs = {}
    for names, shape in shapes:
      path = tuple(map(jax.tree_util.DictKey, names))
      pair = noise.factors(seed, direction, path, layer, shape, rank)
      pairs[names[:-1]] = {"a": pair["a"].astype(dtype), "b": (scale * pair["b"]).astype(dtype)}
    return unflatten_dict(pairs)

  def of_layer(layer: jax.Array) -> Tree:
    return jax.vmap(jax.vmap(functools.partial(adapters, layer)))(directions, scales)

  return jax.tree.map(lambda x: constrain(x, None, "batch"), _stack(of_layer, layers))


def _stack(of_layer: Callable[[jax.Array], Tree], layers: int) -> Tree:
  """Stacks `of_layer` of each layer, with one layer's float32 noise in memory at a time."""
  bits = jax.lax.map(lambda layer: jax.tree.map(as_bits, of_layer(layer)), jnp.arange(layers))
  return jax.tree.map(from_bits, bits)
