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
from rl4reason.models.attention.blocks import Reach, Window

Kernel = Literal["blockwise", "pallas", "cudnn"]

UNIT = 128  # A pack's length T must be a multiple of this.


@flax.struct.dataclass
class Chunks:
  """Packs cut into runs of tokens that no branch leaves, for a recurrent layer to take in turn.

  An index of T stands for no token.
  """

  places: Array  # [B, chunks, tokens of a chunk], their indices in the pack
  parents: Array  # [B, chunks], the chunk that each continues, or -1
  count: Array  # [B], the chunks that are not padding
  earlier: Array  # [B, taps - 1, T], the tokens before each one in its sequence, oldest first


@flax.struct.dataclass
class PrefixTreeMask:
  """The attention mask of sequences that are merged into a prefix tree and laid out depth first.

  The query at index q attends to the key at index k if k <= q < ends[k], that is, if q is k itself
  or continues from it. A padding token attends only to itself.
  """

  ends: Array  # [B, T], the index just after the last token of each token's subtree
  depths: Array  # [B, T], each token's position in the sequences that contain it
  paths: cudnn.Paths | None = None  # Only the cuDNN kernel needs these.
  chunks: Chunks | None = None  # Only recurrent layers need these.
  kernel: Kernel = flax.struct.field(pytree_node=False, default="blockwise")


def attend_packed(
  q: jax.Array,
  k: jax.Array,
  v: jax.Array,
  prefix_tree: PrefixTreeMask,
  window: Window | None = None,
) -> jax.Array:
  """Attends within packs, with each device working on its own packs and heads.

  Args:
    q: queries [B, K, T, R, H].
    k: keys [B, K, T, H].
    v: values [B, K, T, H].
    prefix_tree: the attention mask, which also names the kernel.
    window: how far back a query sees, if the model has sliding layers.

  Returns:
    The output [B, K, T, R, H].
  """

  def attend_pack(window: Window | None, q: Any, k: Any, v: Any, tree: Any) -> jax.Array:
    if tree.paths is not None:
      return cudnn.attend(q, k, v, tree.paths, window)
    reach = Reach(tree.ends, *((tree.depths, tree.depths + window.tokens) if window else ()))
    if tree.kernel == "pallas":
      from rl4reason.models.attention import pallas  # Takes a while to import.

      return pallas.attend(q, k, v, jax.tree.map(jnp.asarray, reach))
    return blockwise.attend(q, k, v, jax.tree.map(jnp.asarray, reach))

  def attend_shard(q: jax.Array, k: Any, v: Any, tree: Any, window: Window | None) -> jax.Array:
    packs = (jax.tree.map(lambda x, b=b: x[b], [q, k, v, tree]) for b in range(len(q)))
    return jnp.stack([attend_pack(window, *pack) for pack in packs])

  heads = ((x, ("batch", "heads")) for x in (q, k, v))
  return per_shard(attend_shard, *heads, (prefix_tree, ["batch"]), (window, ()))
