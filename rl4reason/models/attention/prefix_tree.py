"""The attention mask of a pack, and the call of the kernel that attends under it.

Axis letters are those of `devices/arrays.py`.
"""

from typing import Any, Literal

import flax.struct
import jax
import jax.numpy as jnp

from rl4reason.devices.arrays import Array
from rl4reason.devices.mesh import per_shard
from rl4reason.models.attention import blockwise, cudnn

Kernel = Literal["blockwise", "pallas", "cudnn"]

UNIT = 128  # A pack's length T must be a multiple of this.


@flax.struct.dataclass
class PrefixTreeMask:
  """The attention mask of sequences that are merged into a prefix tree and laid out depth first.

  The query at index q attends to the key at index k if k <= q < ends[k], that is, if q is k itself
  or continues from it. A padding token attends only to itself.
  """

  ends: Array  # [B, T], the index just after the last token of each token's subtree
  depths: Array  # [B, T], each token's position in the sequences that contain it
  paths: cudnn.Paths | None = None  # Only the cuDNN kernel needs these.
  kernel: Kernel = flax.struct.field(pytree_node=False, default="blockwise")


def attend_packed(
  q: jax.Array, k: jax.Array, v: jax.Array, prefix_tree: PrefixTreeMask
) -> jax.Array:
  """Attends within packs, with each device working on its own packs and heads.

  Args:
    q: queries [B, K, T, R, H].
    k: keys [B, K, T, H].
    v: values [B, K, T, H].
    prefix_tree: the attention mask, which also names the kernel.

  Returns:
    The output [B, K, T, R, H].
  """

  def attend_pack(
    q: jax.Array, k: jax.Array, v: jax.Array, prefix_tree: PrefixTreeMask
  ) -> jax.Array:
    if prefix_tree.paths is not None:
      return cudnn.attend(q, k, v, prefix_tree.paths)
    if prefix_tree.kernel == "pallas":
      from rl4reason.models.attention import pallas  # Takes a while to import.

      return pallas.attend(q, k, v, jnp.asarray(prefix_tree.ends))
    return blockwise.attend(q, k, v, jnp.asarray(prefix_tree.ends))

  def attend_shard(*inputs: Any) -> jax.Array:
    packs = (jax.tree.map(lambda x, b=b: x[b], inputs) for b in range(len(inputs[0])))
    return jnp.stack([attend_pack(*pack) for pack in packs])

  by_head = ("batch", "heads")
  return per_shard(
    attend_shard, (q, by_head), (k, by_head), (v, by_head), (prefix_tree, ("batch",))
  )
