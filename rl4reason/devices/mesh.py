"""The device mesh, and the one table that says how arrays are split over it."""

import dataclasses
import logging
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from rl4reason.devices.compiling import compiled, keep_compiled_programs
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.settings import Rule

# Logical axis -> mesh axes. Models and batches name only the logical ones.
RULES: dict[str, tuple[str, ...]] = {
  "batch": ("data", "fsdp", "expert"),
  "expert": ("expert",),
  "embed": ("fsdp",),
  "heads": ("tensor",),
  "mlp": ("tensor",),
  "vocab": ("tensor",),
}

Tree = Any
Axes = Sequence[str | None]
AxisSize = Annotated[int, Rule("at least 1 (or -1 for the rest)", lambda n: n >= 1 or n == -1)]

_log = logging.getLogger(__name__)


@dataclasses.dataclass(slots=True)
class MeshConfig:
  """The number of devices along each mesh axis. One axis may be -1, to take all that remain."""

  data: AxisSize = 1
  fsdp: AxisSize = -1
  tensor: AxisSize = 1
  expert: AxisSize = 1


def make_mesh(config: MeshConfig | None = None, devices: Sequence[Any] | None = None) -> Mesh:
  """Builds the (data, fsdp, tensor, expert) mesh, by default from the devices of all hosts.

  A single device gives a mesh whose axes all have size 1.
  """
  keep_compiled_programs()
  sizes = dataclasses.asdict(config or MeshConfig())
  asked = ", ".join(f"mesh.{name}={size}" for name, size in sizes.items())
  devices = devices or jax.devices()
  free = [name for name, size in sizes.items() if size == -1]
  fixed = math.prod(size for size in sizes.values() if size != -1)
  if len(free) > 1:
    raise UserError(f"Only one mesh axis may be -1, but {asked}.")
  idle_hosts = not free and fixed < len(devices) and jax.process_count() > 1
  if fixed > len(devices) or (free and len(devices) % fixed) or idle_hosts:
    raise UserError(
      f"{asked} does not fit the {len(devices)} device(s) here. "
      "Choose sizes whose product is the number of devices."
    )
  shape = [len(devices) // fixed if size == -1 else size for size in sizes.values()]
  if math.prod(shape) == len(devices):
    grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
  else:
    _log.warning("%s uses only %d of the %d devices.", asked, fixed, len(devices))
    grid = np.array(devices[:fixed]).reshape(shape)
  return Mesh(grid, tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes))


def is_one_cpu(mesh: Mesh) -> bool:
  """Returns whether the mesh is a single CPU device, whose arrays the host can read in place."""
  return mesh.size == 1 and mesh.devices.flat[0].platform == "cpu"


def shard_count(mesh: Mesh | AbstractMesh, axis: str) -> int:
  """Returns the number of shards into which the mesh splits a logical axis."""
  return math.prod(mesh.shape.get(name, 1) for name in RULES[axis])


def sharding(mesh: Mesh, shape: Sequence[int], axes: Axes) -> NamedSharding:
  """Returns the sharding of an array of `shape` whose leading dimensions are the logical `axes`."""
  return NamedSharding(mesh, _spec(mesh, shape, axes))


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
  """Constrains the sharding of `x` by its leading logical `axes`. Without a mesh, returns `x`."""
  mesh = jax.sharding.get_abstract_mesh()
  return x if mesh.empty else jax.lax.with_sharding_constraint(x, _spec(mesh, x.shape, axes))


def per_shard(function: Callable[..., Tree], *inputs: tuple[Tree, Axes]) -> Tree:
  """Calls `function` on each device's shard of the inputs, with `jax.shard_map`.

  Args:
    function: takes one tree for each input, and returns a tree like the first.
    *inputs: pairs of a tree and the leading logical axes of its arrays.

  Returns:
    The function's result, sharded like the first input.
  """
  mesh, trees = jax.sharding.get_abstract_mesh(), [tree for tree, _ in inputs]
  if mesh.empty or mesh.size == 1:
    return function(*trees)
  specs = tuple(
    jax.tree.map(lambda x, axes=axes: _spec(mesh, x.shape, axes), tree) for tree, axes in inputs
  )
  return jax.shard_map(function, in_specs=specs, out_specs=specs[0], check_vma=False)(*trees)


def put_batch(mesh: Mesh, batch: Tree) -> Tree:
  """Puts a tree of host arrays [B, ...] on the devices, split along B.

  Every host passes the whole batch, and transfers only the shards of its own devices.
  """

  def put(x: np.ndarray) -> jax.Array:
    return jax.make_array_from_callback(x.shape, sharding(mesh, x.shape, ["batch"]), x.__getitem__)

  if mesh.size == 1:  # A decode step puts some twenty arrays, and one call is far quicker.
    return jax.device_put(batch, sharding(mesh, (1,), ["batch"]))
  return jax.tree.map(put, batch)


def abstract_batch(mesh: Mesh, batch: Tree) -> Tree:
  """Returns the shapes and shardings that `put_batch` would give, without transferring anything."""
  return jax.tree.map(
    lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding(mesh, x.shape, ["batch"])),
    batch,
  )


def shapes_of(tree: Tree) -> Tree:
  """Returns each array's shape, dtype and sharding, without its values."""
  return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), tree)


def shardings_of(tree: Tree) -> Tree:
  """Returns the sharding of each array in `tree`."""
  return jax.tree.map(lambda x: x.sharding, tree)


def of_one_layer(sharding: Tree) -> Tree:
  """Returns the sharding of one layer's array, given that of the stacked array [L, ...]."""
  if not isinstance(sharding, NamedSharding):
    return sharding
  return sharding.update(spec=PartitionSpec(*sharding.spec[1:]))


def bytes_per_device(tree: Tree) -> int:
  """Returns the bytes that the arrays of `tree`, real or abstract, take on each device."""
  leaves = jax.tree.leaves(tree)
  return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def _spec(mesh: Mesh | AbstractMesh, shape: Sequence[int], axes: Axes) -> PartitionSpec:
  """Returns the partition spec for the logical `axes`.

  A dimension that its mesh axes do not divide, such as 9 heads on 2 devices, is replicated.
  """
  if shard_count(mesh, "expert") == 1:  # It is a batch axis too, and a spec may name it only once.
    axes = [None if axis == "expert" else axis for axis in axes]
  return PartitionSpec(
    *(
      RULES[axis] if axis and size % shard_count(mesh, axis) == 0 else None
      for size, axis in zip(shape, axes, strict=False)
    )
  )


def is_finite(tree: Tree, *, squared: bool = False) -> bool:
  """Returns whether no float in `tree` is NaN or infinite, nor with `squared` overflows as such."""
  floats = [x for x in jax.tree.leaves(tree) if jax.numpy.issubdtype(x.dtype, jax.numpy.floating)]
  return not floats or bool(_are_below(floats, np.float32(1e19 if squared else np.inf)))


@compiled(fused_sums=True)
def _are_below(arrays: list[jax.Array], bound: jax.Array) -> Any:
  # They are counted, since a CPU vectorises a sum but not a logical and.
  return sum((~(abs(x) < bound)).sum(dtype="float32") for x in arrays) == 0
