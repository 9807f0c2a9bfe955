"""Shapes, shardings and initial values of a model's weights and of their LoRA adapters."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh

from rl4reason.devices.mesh import Axes, Tree, sharding, shardings_of
from rl4reason.models.architecture import Architecture
from rl4reason.models.decoder import Decoder
from rl4reason.models.layers.quantised import Format, dequantise, quantise
from rl4reason.models.vision.encoder import Encoder


def abstract_params(arch: Architecture, mesh: Mesh, to: Format | None = None) -> Tree:
  """Returns the shapes and shardings of the float32 weights, without allocating them.

  With `to`, the matrices of the decoder's layers are quantised, except the tiny ones of a
  recurrent layer's gates.
  """
  flat = flatten_dict(placed(mesh, _boxed_shapes(arch)))
  for path, weight in _matrices(arch).items() if to else ():
    if (
      path[0] == "layers" and path[-2] not in ("write", "decay") and weight.value.shape[-1] % 2 == 0
    ):
      stored = jax.eval_shape(functools.partial(quantise, to=to), flat.pop(path))
      flat[*path[:-1], "scales"] = _abstract(mesh, stored["scales"].shape, weight.names)
      codes = _abstract(mesh, stored["codes"].shape, weight.names)
      flat[*path[:-1], "codes"] = codes.update(dtype=stored["codes"].dtype)
  return unflatten_dict(flat)


def quantised_stack(layers: Iterable[Any], to: Format, path: tuple[str, ...], like: Tree) -> Tree:
  """Quantises the weight at `path` a layer at a time, and returns its two stacks by their paths.

  `like` is the flattened result of `abstract_params`.
  """
  keys = [(*path[:-1], name) for name in ("codes", "scales")]
  stacks = {key: np.empty(like[key].shape, like[key].dtype) for key in keys}
  with jax.set_mesh(None):
    for index, weight in enumerate(layers):
      for name, x in quantise(weight, to).items():
        stacks[*path[:-1], name][index] = x
  make = jax.make_array_from_callback
  return {key: make(x.shape, like[key].sharding, x.__getitem__) for key, x in stacks.items()}


def quantised(params: Tree, arch: Architecture, mesh: Mesh, to: Format) -> Tree:
  """Returns weights that are already on the devices, with the layers' matrices quantised."""
  flat, like = flatten_dict(params), flatten_dict(abstract_params(arch, mesh, to))
  for path in sorted(flat.keys() - like.keys()):
    for name, x in quantise(flat.pop(path), to).items():
      flat[*path[:-1], name] = jax.device_put(x, like[*path[:-1], name].sharding)
  return unflatten_dict(flat)


def dequantised(params: Tree) -> Tree:
  """Returns the weights with each quantised matrix expanded to float32."""
  if "codes" in params:
    rest = {name: x for name, x in params.items() if name not in ("codes", "scales")}
    expand = jax.jit(dequantise, static_argnums=1, out_shardings=params["codes"].sharding)
    return rest | {"weight": expand(params, "float32")}
  return {name: dequantised(x) if isinstance(x, dict) else x for name, x in params.items()}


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

  Experts and their router get none.
  An adapter is {"a": [L, rank, in], "b": [L, out, rank]}, sharded like the weight that it adapts.
  `encoder` says whether the image encoder's layers get adapters too.
  """
  adapters = {}
  for path, weight in _matrices(arch).items():
    if "experts" not in path and (encoder or path[0] != "vision"):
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


def _matrices(arch: Architecture) -> dict[tuple[str, ...], Any]:
  """Returns the boxed shapes of the layers' linear maps, by path."""
  weights = flatten_dict(_boxed_shapes(arch)).items()
  boxed = ((path, x) for path, x in weights if isinstance(x, nn.Partitioned))
  return {path: x for path, x in boxed if "layers" in path and path[-1] == "weight"}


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


def _boxed_shapes(arch: Architecture) -> Tree:
  return _traced_shapes(dataclasses.replace(arch, known_tokens=None))


@functools.cache
def _traced_shapes(arch: Architecture) -> Tree:
  return jax.eval_shape(lambda: _init(arch, jax.random.key(0)))


def _unbox(leaf: nn.Partitioned | jax.Array) -> jax.Array:
  return leaf.value if isinstance(leaf, nn.Partitioned) else leaf


def _abstract(mesh: Mesh, shape: tuple[int, ...], axes: Axes) -> jax.ShapeDtypeStruct:
  return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding(mesh, shape, axes))
