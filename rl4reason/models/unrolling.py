"""The sampler's weights: arrays for each layer, in the dtype of computation."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rl4reason.models.decoder import Decoder, Variables
from rl4reason.runtime.devices import memory_bytes
from rl4reason.runtime.mesh import Tree


class Unrolled(NamedTuple):
  outside: Variables  # Of the decoder, without its layers.
  layers: list[Variables]  # Of each block.


def unroll(decoder: Decoder, variables: Variables, mesh: Mesh) -> Unrolled:
  """Given shapes in place of weights, this returns shapes.

  Each data shard gets weights of its own where they take at most a third of a device's memory,
  since otherwise every token would fetch them over the `fsdp` axis again.
  """
  leaves = jax.tree.leaves(variables)
  gathered = sum(math.prod(_gathered(x.sharding).shard_shape(x.shape)) for x in leaves)
  gather = gathered * jnp.dtype(decoder.dtype).itemsize <= memory_bytes(mesh) / 3

  def converted(tree: Tree, layer: int | None = None) -> Tree:
    arrays, structure = jax.tree.flatten(tree)
    targets = tuple(_gathered(x.sharding) if gather else x.sharding for x in arrays)
    pairs = list(zip(arrays, targets, strict=True))
    as_is = all(
      x.dtype == decoder.dtype and x.sharding.is_equivalent_to(to, x.ndim) for x, to in pairs
    )
    if layer is None and as_is:
      return tree
    if layer is not None:
      targets = tuple(map(_of_one_layer, targets))
    if not isinstance(arrays[0], jax.Array):
      shapes = _convert.eval_shape(arrays, layer, decoder.dtype, targets)
      arrays = [x.update(sharding=to) for x, to in zip(shapes, targets, strict=True)]
    elif as_is and mesh.size == 1 and mesh.devices.flat[0].platform == "cpu":
      # By way of NumPy, a slice shares the stack's memory.
      arrays = jax.device_put([np.asarray(x)[layer] for x in arrays], list(targets))
    else:
      arrays = _convert(arrays, layer, decoder.dtype, targets)
    return jax.tree.unflatten(structure, arrays)

  stacked = {name: collection["layers"] for name, collection in variables.items()}
  outside = {key: tree for key, tree in variables["params"].items() if key != "layers"}
  layers = [converted(stacked, i) for i in range(decoder.arch.layers)]
  return Unrolled(converted({"params": outside}), layers)


def _gathered(sharding: Tree) -> Tree:
  if not isinstance(sharding, NamedSharding):
    return sharding
  spec = (None if axes in ("fsdp", ("fsdp",)) else axes for axes in sharding.spec)
  return sharding.update(spec=PartitionSpec(*spec))


def _of_one_layer(sharding: Tree) -> Tree:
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
