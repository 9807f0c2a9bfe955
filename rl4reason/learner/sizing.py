"""Estimates the memory of an update, and chooses the size of its packs.

The choice rests on a formula, since compiling each candidate would take minutes. The formula errs
towards too much memory, and `plan` checks its choice against the compiler.
"""

import dataclasses
import math

import jax
import numpy as np

from rl4reason.devices.mesh import bytes_per_device, shard_count
from rl4reason.devices.properties import memory_bytes
from rl4reason.learner.objectives import Objective
from rl4reason.models.architecture import layer_weights
from rl4reason.models.attention.packing import bucket
from rl4reason.models.attention.prefix_tree import UNIT
from rl4reason.models.logprobs import COPIES_OF_LOGITS, logit_chunks
from rl4reason.models.model import Model

_USABLE_SHARE = 0.9  # Of a device's memory. The rest is lost to fragmentation.
# Larger packs gain no speed.
_MOST_ON_A_CPU, _MOST_TOKENS = 2048, 16_384
_FEWEST_TOKENS = 256


def copies_held(objective: Objective) -> int:
  """Counts the trained weights, AdamW's two moments, and the reference of any KL term."""
  return 3 + bool(objective.kl)


@dataclasses.dataclass(frozen=True)
class UpdateMemory:
  """Estimates the bytes that an update with AdamW takes on each device.

  Attributes:
    model: the policy. Its variables may be only shapes.
    copies: how many float32 copies of the trained weights are always held, such as AdamW's moments.
    longest: the most tokens of a sequence. One is never cut, so a pack holds at least so many.
  """

  model: Model
  copies: int
  longest: int = 0

  @property
  def trained(self) -> int:
    """The bytes of one float32 copy of the trained weights."""
    arrays = jax.tree.leaves(self.model.variables[self.model.trained_collection])
    return 4 * sum(math.prod(x.sharding.shard_shape(x.shape)) for x in arrays)

  @property
  def resident(self) -> int:
    """The bytes of the frozen weights, and of all the copies of the trained ones."""
    variables, trained = self.model.variables, self.model.trained_collection
    frozen = bytes_per_device([x for name, x in variables.items() if name != trained])
    return frozen + self.copies * self.trained

  def has_room(self, tokens: int, remat: bool) -> bool:
    """Returns whether an update on packs of `tokens` leaves some memory to spare."""
    return self.peak(tokens, remat) <= _USABLE_SHARE * memory_bytes(self.model.mesh)

  def pack_tokens(self) -> int:
    """Returns the `micro_batch_tokens` that suit the devices."""
    is_cpu = self.model.mesh.devices.flat[0].platform == "cpu"
    tokens = _MOST_ON_A_CPU if is_cpu else _MOST_TOKENS
    while tokens > _FEWEST_TOKENS and not self.has_room(tokens, self.model.decoder.remat):
      tokens //= 2
    return tokens

  def peak(self, micro_batch_tokens: int, remat: bool) -> float:
    """Returns the most bytes that are in use during an update."""
    arch, mesh = self.model.decoder.arch, self.model.mesh
    size, split = np.dtype(self.model.decoder.dtype).itemsize, shard_count(mesh, "mlp")
    queries, keys = arch.heads * arch.head_width, arch.kv_heads * arch.head_width
    hidden, mixed, rest = arch.mlp_width, queries + keys, 0.0
    if experts := arch.experts:  # Each token is copied for its experts, along the expert axis too.
      copies = experts.active * shard_count(mesh, "expert")
      hidden, rest = hidden + copies * experts.width, rest + 16 * copies * arch.width
    if sizes := arch.recurrence:  # The convolution's inputs, and a state for every eight tokens.
      mixed = max(mixed, sizes.channels + 2 * sizes.value_heads * sizes.value_width)
      rest += (48 * sizes.channels + 2 * sizes.state_bytes / 8) / split
    projections = 2 * (mixed + hidden) / split + 2 * arch.width
    saved = arch.layers * (4 * arch.width + (0 if remat else size * projections))
    # One layer's backward pass, with the padded copies that a fused attention kernel makes.
    working = 8 * projections + 64 * (queries + keys) / split + rest
    tokens = max(micro_batch_tokens, bucket(self.longest, UNIT, per_doubling=4))
    chunks, vocabulary = logit_chunks(mesh), arch.vocab_size / split
    logits = COPIES_OF_LOGITS * 4 * chunks.tokens * (chunks.vocabulary or vocabulary)
    head = 2 * size * vocabulary * arch.width
    # A micro-batch's gradient exists beside the sum of the earlier ones.
    return (
      self.resident
      + 2 * self.trained
      + head
      + logits
      + self._encoder
      + self._layer
      + tokens * (saved + working)
    )

  @property
  def _layer(self) -> float:
    """One layer's weights as the products take them, if they must be gathered or expanded."""
    arch, mesh = self.model.decoder.arch, self.model.mesh
    count = layer_weights(arch) / arch.layers * self.model.is_quantised
    count += arch.expert_weights / shard_count(mesh, "expert")
    return 2 * 4 * count / shard_count(mesh, "mlp")

  @property
  def _encoder(self) -> int:
    """The activations of an image encoder that is trained, for a chunk of 4,096 patches."""
    vision = self.model.decoder.arch.vision
    if vision is None or "frozen" in self.model.variables:
      return 0
    size = np.dtype(self.model.decoder.dtype).itemsize
    return 4096 * vision.layers * size * (6 * vision.width + 2 * vision.mlp_width)
