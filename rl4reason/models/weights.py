"""Shapes, shardings and initial values of a model's weights and of their LoRA adapters."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh

from rl4reason.devices.mesh import Axes, Tree, sharding, shardings_of
from rl4reason.models.architecture import Architecture
from rl4reason.models.decoder import Decoder
from rl4reason.models.vision.encoder import Encoder


def abstract_params(arch: Architecture, mesh: Mesh) -> Tree:
  """Returns the shapes and shardings of the float32 weights, without allocating them."""
  return placed(mesh, _boxed_shapes(arch))


def placed(mesh: Mesh, boxed: Tree) -> Tree:
  """Returns float32 shapes with shardings, for variables that Flax boxed with logical axes."""

  def abstract_leaf(leaf: nn.Partitioned | jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    if isinstance(leaf, nn.Partitioned):
      return _abstract(mesh, leaf.value.shape, leaf.names)
    return _abstract(mesh, leaf.shape, ())

  return jax.tree.map(abstract_leaf, boxed, is_leaf=lambda x: isinstance(x, nn.Partitioned))


def unboxed(boxed: Tree) -> Tree:
  """Returns the variables without the `nn.Partitioned` boxes that hold their logical axes."""
  return jax.tree.map(_unbox, boxed, is_leaf=lambda x: isinstance(x, nn.Partitioned))


def init_params(arch: Architecture, mesh: Mesh, key: jax.Array) -> Tree:
  """Returns random weights, which are created already sharded and are the same on any mesh."""
  return _jitted_init(arch, mesh)(key)


@functools.lru_cache(maxsize=16)
def _jitted_init(arch: Architecture, mesh: Mesh) -> Callable[[jax.Array], Tree]:
  layout = shardings_of(abstract_params(arch, mesh))
  return jax.jit(lambda key: unboxed(_init(arch, key)), out_shardings=layout)


def abstract_lora(arch: Architecture, mesh: Mesh, rank: int, *, encoder: bool = True) -> Tree:
  """Returns the shapes and shardings of LoRA adapters for every linear map in the layers.

  An adapter is {"a": [L, rank, in], "b": [L, out, rank]}, sharded like the weight that it adapts.
  `encoder` says whether the image encoder's layers get adapters too.
  """
  adapters = {}
  for path, weight in flatten_dict(_boxed_shapes(arch)).items():
    is_matrix = "layers" in path and path[-1] == "weight" and isinstance(weight, nn.Partitioned)
    if is_matrix and (encoder or path[0] != "vision"):
      (layers, outputs, inputs), (_, out_axis, in_axis) = weight.value.shape, weight.names
      adapters[path[:-1]] = {
        "a": _abstract(mesh, (layers, rank, inputs), (None, None, in_axis)),
        "b": _abstract(mesh, (layers, outputs, rank), (None, out_axis)),
      }
  return unflatten_dict(adapters)


def init_lora(
  arch: Architecture, mesh: Mesh, rank: int, key: jax.Array, *, encoder: bool = True
) -> Tree:
  """Returns new LoRA adapters (arXiv:2106.09685). "b" is zero, so the model starts unchanged."""
  abstract = abstract_lora(arch, mesh, rank, encoder=encoder)

  def init(key: jax.Array) -> Tree:
    adapters = {}
    for index, (path, pair) in enumerate(sorted(_adapters_by_path(abstract).items())):
      shape = pair["a"].shape
      a = jax.random.uniform(jax.random.fold_in(key, index), shape, minval=-1) * shape[-1] ** -0.5
      adapters[path] = {"a": a, "b": jnp.zeros(pair["b"].shape)}
    return unflatten_dict(adapters)

  return jax.jit(init, out_shardings=shardings_of(abstract))(key)


def merge_lora(params: Tree, lora: Tree, scale: float) -> Tree:
  """Returns float32 weights with the adapters folded in, as weight + scale * b @ a."""
  flat = flatten_dict(params)
  for path, pair in _adapters_by_path(lora).items():
    weight = flat[*path, "weight"]
    merged = weight + scale * jnp.matmul(pair["b"], pair["a"], precision="highest")
    flat[*path, "weight"] = jax.device_put(merged, weight.sharding)
  return unflatten_dict(flat)


def _adapters_by_path(lora: Tree) -> dict[tuple[str, ...], Tree]:
  """Returns each adapter's {"a", "b"} by the path of the module that it adapts."""
  return flatten_dict(lora, is_leaf=lambda _, tree: "a" in tree)


def _init(arch: Architecture, key: jax.Array) -> Tree:
  tokens = jnp.zeros((1, 1, 1), jnp.int32)
  params = Decoder(arch).init(key, tokens, tokens == 0, method=Decoder.text)["params"]
  if not (vision := arch.vision):
    return params
  count = max(1, vision.tile // (vision.patch * vision.merge)) ** 2
  tile = jnp.zeros((1, count, vision.merge**2, 3 * vision.patch**2)), jnp.ones((1, 2), int)
  encoder = Encoder(vision, arch.width).init(jax.random.fold_in(key, 1), *tile)
  return {**params, "vision": encoder["params"]}


@functools.cache
def _boxed_shapes(arch: Architecture) -> Tree:
  return jax.eval_shape(lambda: _init(arch, jax.random.key(0)))


def _unbox(leaf: nn.Partitioned | jax.Array) -> jax.Array:
  return leaf.value if isinstance(leaf, nn.Partitioned) else leaf


def _abstract(mesh: Mesh, shape: tuple[int, ...], axes: Axes) -> jax.ShapeDtypeStruct:
  return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding(mesh, shape, axes))
