"""Converts a model's stacked weights to the sampler's: separate layers, in the compute dtype.

Axis letters are those of `runtime/arrays.py`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rl4reason.models.decoder import Decoder, Variables
from rl4reason.runtime.devices import memory_bytes
from rl4reason.runtime.mesh import RULES, Tree


@flax.struct.dataclass
class Part:
  """The variables of one layer, or of the decoder without its layers.

  `varies` lets one batch run several perturbed models, for evolution strategies. With "shard",
  every array has a leading axis B, with a copy for each data shard. With "row", the "lora" arrays
  have leading axes [B, N], with an adapter for each of the N sequences of a shard.
  """

  variables: Variables
  varies: Literal["shard", "row"] | None = flax.struct.field(pytree_node=False, default=None)

  def run(self, function: Callable[..., Tree], *inputs: Tree, owners: Any = None) -> Tree:
    """Returns `function(variables, *inputs)`, with each shard or row using its own variables.

    Args:
      function: takes the variables and `inputs`, and returns arrays [B, ...].
      *inputs: trees of arrays [B, ...].
      owners: [B, G, T], the index in N of each token's sequence. Only "row" needs it.
    """
    if self.varies == "row":
      lora = jax.tree.map(lambda x: jax.vmap(lambda x, n: x[n])(x, owners), self.variables["lora"])
      return function(self.variables | {"lora": lora}, *inputs)
    if self.varies is None:
      return function(self.variables, *inputs)

    def run_shard(variables: Variables, *inputs: Tree) -> Tree:
      outputs = function(variables, *jax.tree.map(lambda x: x[None], inputs))
      return jax.tree.map(lambda x: x[0], outputs)

    return jax.vmap(run_shard, spmd_axis_name=RULES["batch"])(self.variables, *inputs)


class Unrolled(NamedTuple):
  """A decoder's variables with the layers unstacked, so that they can be run one at a time."""

  outside: Part  # The embedding, the final norm, the head and any image encoder.
  layers: list[Part]

  @property
  def varies(self) -> Literal["shard", "row"] | None:
    return self.layers[0].varies


def unroll(decoder: Decoder, variables: Variables, mesh: Mesh) -> Unrolled:
  """Unstacks the layers and casts all the variables to the decoder's dtype.

  If the weights then take at most a third of a device's memory, they are replicated over the `fsdp`
  axis, since otherwise every decoding step would gather them again. Abstract variables (shapes with
  shardings) give an abstract result.
  """
  leaves = jax.tree.leaves(variables)
  size = sum(math.prod(gathered(x.sharding).shard_shape(x.shape)) for x in leaves)
  gather = size * jnp.dtype(decoder.dtype).itemsize <= memory_bytes(mesh) / 3

  def converted(tree: Tree, layer: int | None = None) -> Part:
    arrays, structure = jax.tree.flatten(tree)
    targets = tuple(gathered(x.sharding) if gather else x.sharding for x in arrays)
    pairs = list(zip(arrays, targets, strict=True))
    as_is = all(
      x.dtype == decoder.dtype and x.sharding.is_equivalent_to(to, x.ndim) for x, to in pairs
    )
    if layer is None and as_is:
      return Part(tree)
    if layer is not None:
      targets = tuple(map(of_one_layer, targets))
    if not isinstance(arrays[0], jax.Array):
      shapes = _convert.eval_shape(arrays, layer, decoder.dtype, targets)
      arrays = [x.update(sharding=to) for x, to in zip(shapes, targets, strict=True)]
    elif as_is and mesh.size == 1 and mesh.devices.flat[0].platform == "cpu":
      # A slice taken through NumPy shares the stacked array's memory instead of copying it.
      arrays = jax.device_put([np.asarray(x)[layer] for x in arrays], list(targets))
    else:
      arrays = _convert(arrays, layer, decoder.dtype, targets)
    return Part(jax.tree.unflatten(structure, arrays))

  outside, stacked = split(variables)
  return Unrolled(converted(outside), [converted(stacked, i) for i in range(decoder.arch.layers)])


def split(variables: Variables) -> tuple[Variables, Variables]:
  """Splits variables into those outside the layers and the layers' stacked ones [L, ...]."""
  rest = {
    name: {k: x for k, x in tree.items() if k != "layers"} for name, tree in variables.items()
  }
  stacks = {name: tree["layers"] for name, tree in variables.items() if "layers" in tree}
  return {name: tree for name, tree in rest.items() if tree}, stacks


def gathered(sharding: Tree) -> Tree:
  """Returns `sharding` with its arrays replicated over the `fsdp` axis instead of split over it."""
  if not isinstance(sharding, NamedSharding):
    return sharding
  spec = (None if axes in ("fsdp", ("fsdp",)) else axes for axes in sharding.spec)
  return sharding.update(spec=PartitionSpec(*spec))


def of_one_layer(sharding: Tree) -> Tree:
  """Returns the sharding of one layer's array, given that of the stacked array [L, ...]."""
  if not isinstance(sharding, NamedSharding):
    return sharding
  return sharding.update(spec=PartitionSpec(*sharding.spec[1:]))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _convert(arrays: list[jax.Array], layer: Any, dtype: str, targets: tuple[Any, ...]) -> Tree:
  def convert(x: jax.Array, target: Any) -> jax.Array:
    if layer is not None:
      x = jax.lax.dynamic_index_in_dim(x, layer, keepdims=False)
    return jax.lax.with_sharding_constraint(x.astype(dtype), target)

  return list(map(convert, arrays, targets))
