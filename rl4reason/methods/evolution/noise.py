"""Directions in weight space. They are drawn again from their keys wherever they are needed.

A direction is a function of the step's key, its number, the tensor's name and the layer. So no two
tensors get the same noise, and the mesh changes nothing.
"""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rl4reason.devices.compiling import compiled
from rl4reason.devices.mesh import Tree

# On a CPU this draws four times as fast as JAX's default.
_GENERATOR = "threefry4x32"
OUTSIDE = np.int32(-1)  # The layer number of a tensor outside the layers, such as the embedding.
_FACTORS_AT_ONCE = 64

Path = tuple[Any, ...]


def seed_of(key: jax.Array) -> np.ndarray:
  """Returns the data of the key that all of a step's directions come from."""
  return np.asarray(jax.random.bits(key, (4,), jnp.uint32))


def normal(seed: Any, direction: Any, path: Path, layer: Any, shape: tuple[int, ...]) -> jax.Array:
  """Returns one direction's Gaussian noise for the tensor at `path`, in `layer` or `OUTSIDE`."""
  name = zlib.crc32(jax.tree_util.keystr(path, simple=True, separator="/").encode())
  # Threefry's streams are independent however little their keys differ, so no hashing is needed.
  words = jnp.stack([jnp.uint32(x) for x in (0, name, direction, layer + 1)])
  return jax.random.normal(jax.random.wrap_key_data(seed ^ words, impl=_GENERATOR), shape)


def factors(
  seed: Any, direction: Any, path: Path, layer: Any, shape: tuple[int, ...], rank: int
) -> dict[str, jax.Array]:
  """Returns A [rank, in] and B [out, rank], whose product B A has entries of variance 1."""
  b, a = jnp.split(normal(seed, direction, path, layer, (rank, sum(shape))), shape[:1], axis=1)
  return {"a": a, "b": b.T * rank**-0.5}


def is_matrix(stack: Any) -> bool:
  """Returns whether a stack of the layers' tensors is one that low-rank noise perturbs."""
  return stack.ndim == 3


@compiled(static_argnums=(3, 4), donate_argnums=0)
def apply_update(
  weights: Tree, seed: Any, steps: jax.Array, rank: int, layout: tuple[Any, ...]
) -> Tree:
  """Adds steps[i] times direction i to `weights`, for every i. `layout` has their shardings."""
  size = _FACTORS_AT_ONCE if rank else 1
  steps = jnp.pad(steps, (0, -len(steps) % size)).reshape(-1, size)

  def term(chunk: Any, path: Path, layer: Any, shape: tuple[int, ...]) -> jax.Array:
    if not rank:
      return steps[chunk, 0] * normal(seed, chunk, path, layer, shape)
    directions = chunk * size + jnp.arange(size)
    pairs = jax.vmap(lambda n: factors(seed, n, path, layer, shape, rank))(directions)
    scaled = pairs["b"] * steps[chunk, :, None, None]
    return jnp.einsum("nor,nri->oi", scaled, pairs["a"], precision="highest")

  def move(path: Path, x: jax.Array, sharding: Any) -> jax.Array:
    stacked = path[0].key == "layers"
    if rank and not (stacked and is_matrix(x)):
      return x

    def add(chunk: Any, total: jax.Array) -> jax.Array:
      if stacked:
        total += jax.vmap(lambda i: term(chunk, path[1:], i, x.shape[1:]))(jnp.arange(len(x)))
      else:
        total += term(chunk, path, OUTSIDE, x.shape)
      return jax.lax.with_sharding_constraint(total, sharding)

    # The small terms are summed first, so that the weights are rounded once.
    total = jax.lax.fori_loop(0, len(steps), add, jnp.zeros_like(x))
    return jax.lax.with_sharding_constraint(x + total, sharding)

  return jax.tree.map_with_path(
    move, weights, jax.tree.unflatten(jax.tree.structure(weights), layout)
  )
