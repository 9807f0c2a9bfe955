"""The layout of a pack, and the choice of the kernel that attends over it.

Axes: B packs, T tokens, K key-value heads, R query heads to each of those, H head width.
"""

from typing import Any, Literal

import flax.struct
import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from rl4reason.models.architecture import Architecture
from rl4reason.models.packed import blockwise, cudnn
from rl4reason.runtime.mesh import per_shard

Kernel = Literal["blockwise", "pallas", "cudnn"]

UNIT = 128  # T is a multiple of this.


@flax.struct.dataclass
class PrefixTreeMask:
  """Sequences merged at their common prefixes, and laid out depth first.

  Token k is seen by the tokens k <= q < ends[k], which are itself and all that continue from it.
  Padding sees only itself.
  """

  ends: Any  # [B, T]
  depths: Any  # [B, T], a token's position in its sequences
  paths: cudnn.Paths | None = None  # For that kernel alone.
  kernel: Kernel = flax.struct.field(pytree_node=False, default="blockwise")


def best_kernel(mesh: Mesh, arch: Architecture, dtype: str) -> Kernel:
  device = mesh.devices.flat[0]
  if device.platform == "tpu":
    return "pallas"
  if device.platform == "gpu" and cudnn.supports(device, arch.head_width, dtype):
    return "cudnn"
  return "blockwise"


def attend_packed(
  q: jax.Array, k: jax.Array, v: jax.Array, prefix_tree: PrefixTreeMask
) -> jax.Array:
  """Mixes values [B, K, T, H] for queries [B, K, T, R, H], each device its own packs and heads."""

  def one(q: jax.Array, k: jax.Array, v: jax.Array, prefix_tree: PrefixTreeMask) -> jax.Array:
    if prefix_tree.paths is not None:
      return cudnn.attend(q, k, v, prefix_tree.paths)
    if prefix_tree.kernel == "pallas":
      from rl4reason.models.packed import pallas  # Takes a while to import.

      return pallas.attend(q, k, v, prefix_tree.ends)
    return blockwise.attend(q, k, v, prefix_tree.ends)

  def each(*inputs: Any) -> jax.Array:
    packs = (jax.tree.map(lambda x, b=b: x[b], inputs) for b in range(len(inputs[0])))
    return jnp.stack([one(*pack) for pack in packs])

  by_head = ("batch", "heads")
  return per_shard(each, (q, by_head), (k, by_head), (v, by_head), (prefix_tree, ("batch",)))
