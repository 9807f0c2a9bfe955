"""Chooses the mesh for a model, and the shardings in which the sampler reads its weights."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rl4reason.devices.mesh import MeshConfig, Tree, make_mesh
from rl4reason.devices.properties import memory_bytes
from rl4reason.models.architecture import Architecture
from rl4reason.models.config import ModelConfig
from rl4reason.models.model import Model
from rl4reason.models.precision import compute_dtype, dtype_as
from rl4reason.models.weights import abstract_lora, abstract_params


def gathered(sharding: Tree) -> Tree:
  """Returns `sharding` with its arrays replicated over the `fsdp` axis instead of split over it."""
  if not isinstance(sharding, NamedSharding):
    return sharding
  spec = (None if axes in ("fsdp", ("fsdp",)) else axes for axes in sharding.spec)
  return sharding.update(spec=PartitionSpec(*spec))


def fits_each_shard(arrays: Sequence[Any], dtype: str, mesh: Mesh) -> bool:
  """Returns whether a data shard's own copy of the weights takes at most a third of a device."""
  sizes = (
    math.prod(gathered(x.sharding).shard_shape(x.shape)) * dtype_as(x, dtype).itemsize
    for x in arrays
  )
  return sum(sizes) <= memory_bytes(mesh) / 3


def sampler_shardings(arrays: Sequence[Any], dtype: str, mesh: Mesh) -> list[Any]:
  """Returns the shardings for sampling: with a copy on each data shard, if there is room."""
  has_room = fits_each_shard(arrays, dtype, mesh)
  return [gathered(x.sharding) if has_room else x.sharding for x in arrays]


def copies_each_layer(model: Model) -> bool:
  """Returns whether the sampler gives each layer arrays of its own, in place of slices of a stack.

  A GPU needs that, if there is room. Inside a loop it would copy a slice for every token. Outside
  one it reads the slice in place, but must compile and tune a kernel for each layer's offset.
  """
  if model.mesh.devices.flat[0].platform != "gpu" or model.is_quantised:
    return False
  return fits_each_shard(jax.tree.leaves(model.variables), model.decoder.dtype, model.mesh)


def fitted_mesh(
  arch: Architecture, model: ModelConfig, devices: Sequence[Any], *, splits_experts: bool
) -> Mesh:
  """Returns a mesh on which sampling gathers no weights.

  The model is split over as few devices as leave room for the sampler's copy of it: by experts if
  it has them, and otherwise along the `tensor` axis.

  Args:
    arch: the model's architecture.
    model: gives the weights' precision and any adapters.
    devices: those of all the hosts.
    splits_experts: whether the `expert` axis may be used. Evolution strategies cannot use it.
  """
  for size in (n for n in range(1, len(devices) + 1) if len(devices) % n == 0):
    experts = math.gcd(size, arch.experts.count) if arch.experts and splits_experts else 1
    mesh = make_mesh(MeshConfig(tensor=size // experts, expert=experts), devices)
    lora = abstract_lora(arch, mesh, model.lora_rank) if model.lora_rank else {}
    arrays = jax.tree.leaves([abstract_params(arch, mesh, model.quantise), lora])
    if fits_each_shard(arrays, compute_dtype(model.dtype, arch, mesh), mesh):
      break
  return mesh
