"""The weights that the sampler reads: in the dtype of the products, and a layer at a time.

Axis letters are those of `devices/arrays.py`.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from rl4reason.devices.compiling import compiled
from rl4reason.devices.mesh import RULES, Tree, is_one_cpu, of_one_layer
from rl4reason.models.decoder import Variables, block_name
from rl4reason.models.model import Model
from rl4reason.models.placement import (
  copies_each_layer,
  fits_each_shard,
  gathered,
  sampler_shardings,
)
from rl4reason.models.precision import dtype_as, round_weight, storage_dtype


@flax.struct.dataclass
class Part:
  """The variables of one layer, of the stack of layers, or of the decoder without its layers.

  `varies` lets one batch run several perturbed models, for evolution strategies. With "shard",
  every array has a leading axis B, with a copy for each data shard. With "row", the "lora" arrays
  have leading axes [B, adapters], and each row names its own. In a stack, L comes before these.
  """

  variables: Variables
  varies: Literal["shard", "row"] | None = flax.struct.field(pytree_node=False, default=None)

  def run(self, function: Callable[..., Tree], *inputs: Tree, adapters: Any = None) -> Tree:
    """Returns `function(variables, *inputs)`, with each shard or row using its own variables.

    Args:
      function: takes the variables and `inputs`, and returns arrays [B, ...].
      *inputs: trees of arrays [B, ...].
      adapters: [B, G], the index of each row's adapter. Only "row" needs it.
    """
    if self.varies == "row":
      take = jax.vmap(lambda x, index: x[index, None])
      lora = jax.tree.map(lambda x: take(x, adapters), self.variables["lora"])
      return function(self.variables | {"lora": lora}, *inputs)
    if self.varies is None:
      return function(self.variables, *inputs)

    def run_shard(variables: Variables, *inputs: Tree) -> Tree:
      outputs = function(variables, *jax.tree.map(lambda x: x[None], inputs))
      return jax.tree.map(lambda x: x[0], outputs)

    return jax.vmap(run_shard, spmd_axis_name=RULES["batch"])(self.variables, *inputs)


@flax.struct.dataclass
class SamplerWeights:
  """A decoder's variables, divided into those of the layers and the rest."""

  outside: Part  # The embedding, the final norm, the head and any image encoder.
  layers: Part | list[Part]  # A stack, or a view or a copy of each layer of it.

  @classmethod
  def of(cls, outside: Part, stack: Part, mesh: Mesh) -> "SamplerWeights":
    """Returns the weights without copying them."""
    leaves = jax.tree.leaves(stack)
    if not is_one_cpu(mesh) or not all(isinstance(x, jax.Array) for x in leaves):
      return cls(outside, stack)
    # A CPU program would copy a layer out of its stack, but a slice taken through NumPy shares it.
    arrays = jax.tree.map_with_path(_on_host, stack)
    views = [jax.tree.map(lambda x, i=i: x[i], arrays) for i in range(len(leaves[0]))]
    shardings = jax.tree.map(lambda x: of_one_layer(x.sharding), stack)
    return cls(outside, jax.device_put(views, [shardings] * len(views)))

  def layer(self, index: int, period: int, after: Any = None) -> Part:
    """Returns one layer's variables. A stack is sliced, so it is for use inside a program.

    Quantised codes are sliced only `after` the layer's input, or XLA would copy them all at once.
    """
    (number, place), stack = divmod(index, period), self.layers
    part = stack[number] if isinstance(stack, list) else stack
    if period > 1:
      part = Part({k: x[block_name(place)] for k, x in part.variables.items()}, part.varies)
    if isinstance(stack, list):
      return part
    if any(jnp.issubdtype(x.dtype, jnp.integer) for x in jax.tree.leaves(part)):
      number, _ = jax.lax.optimization_barrier((number, after))
    return jax.tree.map(lambda x: x[number], part)


class WeightSource(Protocol):
  """Provides the weights of the rows that are running. Each row belongs to a numbered member."""

  @property
  def is_exclusive(self) -> bool:
    """Whether a shard can run only one member at a time."""

  def load(self, members: Sequence[Sequence[int]]) -> tuple[SamplerWeights, list[list[int]]]:
    """Returns the weights for the members on each shard, and each row's adapter index."""


class SharedWeights:
  """The `WeightSource` in which every row runs the model itself."""

  is_exclusive = False

  def __init__(self, model: Model) -> None:
    if not copies_each_layer(model):
      outside, stack = split(for_sampling(model))
      self.weights = SamplerWeights.of(Part(outside), Part(stack), model.mesh)
      return
    outside, stack = split(model.variables)
    outside = for_sampling(dataclasses.replace(model, variables=outside))
    self.weights = SamplerWeights(Part(outside), list(map(Part, _copied_layers(stack, model))))

  def load(self, members: Sequence[Sequence[int]]) -> tuple[SamplerWeights, list[list[int]]]:
    return self.weights, [[0] * len(own) for own in members]


def for_sampling(model: Model) -> Variables:
  """Returns the model's variables in the decoder's dtype. Those that have it are not copied.

  If the weights take at most a third of a device's memory, they are replicated over the `fsdp`
  axis, since otherwise every token would gather them again. Abstract variables (shapes with
  shardings) give an abstract result.
  """
  (arrays, structure), dtype = jax.tree.flatten(model.variables), np.dtype(model.decoder.dtype)
  shardings, targets = sampler_shardings(arrays, model.decoder.dtype, model.mesh), {}
  if model.mesh.shape["fsdp"] > 1 and not fits_each_shard(arrays, model.decoder.dtype, model.mesh):
    _warn_of_gathers()
  for index, (x, target) in enumerate(zip(arrays, shardings, strict=True)):
    if x.dtype != dtype_as(x, dtype) or not x.sharding.is_equivalent_to(target, x.ndim):
      targets[index] = target
  inputs = [arrays[index] for index in targets]
  if all(isinstance(x, jax.Array) for x in inputs):
    with jax.set_mesh(model.mesh):
      outputs = _convert(inputs, dtype, tuple(targets.values())) if inputs else []
  else:
    pairs = zip(inputs, targets.values(), strict=True)
    outputs = [x.update(dtype=dtype_as(x, dtype), sharding=to) for x, to in pairs]
  for index, x in zip(targets, outputs, strict=True):
    arrays[index] = x
  return jax.tree.unflatten(structure, arrays)


def split(variables: Variables) -> tuple[Variables, Variables]:
  """Splits variables into those outside the layers and the layers' stacked ones [L, ...]."""
  rest = {
    name: {k: x for k, x in tree.items() if k != "layers"} for name, tree in variables.items()
  }
  stacks = {name: tree["layers"] for name, tree in variables.items() if "layers" in tree}
  return {name: tree for name, tree in rest.items() if tree}, stacks


def _copied_layers(stack: Variables, model: Model) -> list[Variables]:
  """Returns each layer's own arrays, in the dtype and the sharding of `for_sampling`."""
  (arrays, structure), dtype = jax.tree.flatten(stack), np.dtype(model.decoder.dtype)
  targets = tuple(of_one_layer(gathered(x.sharding)) for x in arrays)

  def layer(index: int) -> list[Any]:
    if isinstance(arrays[0], jax.Array):
      return _convert_layer(arrays, dtype, targets, np.int32(index))
    pairs = zip(arrays, targets, strict=True)
    return [jax.ShapeDtypeStruct(x.shape[1:], dtype, sharding=to) for x, to in pairs]

  with jax.set_mesh(model.mesh):
    return [jax.tree.unflatten(structure, layer(index)) for index in range(arrays[0].shape[0])]


def _on_host(path: Any, x: jax.Array) -> np.ndarray:
  """Returns a view of an array. Experts come as bits, or each token would convert them all."""
  is_expert = jax.tree_util.DictKey("experts") in path and path[-1].key == "weight"
  return np.asarray(x).view(storage_dtype(x.dtype) if is_expert else x.dtype)


@functools.cache
def _warn_of_gathers() -> None:
  logging.getLogger(__name__).warning(
    "The weights are too large to copy to each data shard, so every sampled token gathers them "
    "over the fsdp axis, which is slow. Leave the mesh unset, or raise mesh.tensor."
  )


@compiled(static_argnums=(1, 2))
def _convert(arrays: list[jax.Array], dtype: np.dtype, targets: tuple[Any, ...]) -> Tree:
  return jax.lax.with_sharding_constraint([round_weight(x, dtype) for x in arrays], list(targets))


@compiled(static_argnums=(1, 2))
def _convert_layer(
  stacks: list[jax.Array], dtype: np.dtype, targets: tuple[Any, ...], index: jax.Array
) -> Tree:
  return _convert.nested([x[index] for x in stacks], dtype, targets)
