"""Chooses `micro_batch_tokens`, `sampling.max_rows` and remat from the devices' memory.

The choice rests on a formula, since compiling each candidate would take minutes. The formula errs
towards too much memory, and `plan` checks its choice against the compiler.
"""

import dataclasses
import math
from collections.abc import Iterable

import jax
import numpy as np

from rl4reason.devices.mesh import Tree, bytes_per_device, shard_count
from rl4reason.devices.properties import memory_bytes
from rl4reason.models.architecture import layer_weights
from rl4reason.models.attention.packing import bucket
from rl4reason.models.attention.prefix_tree import UNIT
from rl4reason.models.logprobs import logit_chunks
from rl4reason.models.model import Model
from rl4reason.models.precision import dtype_as
from rl4reason.runtime.defaults import fill_unset, is_auto
from rl4reason.runtime.settings import copy_sections
from rl4reason.sampling.decoding.kv_cache import CACHE_SHARE, cache_budget
from rl4reason.sampling.decoding.weights import gathered
from rl4reason.training.config import Config

_USABLE_SHARE = 0.9  # Of a device's memory. The rest is lost to fragmentation.
# Beyond these an accelerator gains no speed. A CPU gains none beyond the config's defaults.
_MAX_ROWS, _MAX_TOKENS = 512, 16_384
_MIN_ROWS, _MIN_TOKENS = 8, 256
_TOKENS_WORTH_REMAT = 2048  # Remat costs a third more arithmetic, and smaller packs cost more.
_COPIES_OF_LOGITS = 4  # That are alive at once, in the loss or in the sampler.


@dataclasses.dataclass(frozen=True)
class MemoryModel:
  """Estimates the bytes that a stage of a run takes on each device.

  Attributes:
    model: the policy. Its variables may be only shapes.
    config: the stage's config.
  """

  model: Model
  config: Config

  @property
  def budget(self) -> float:
    """The bytes that an estimate should stay within."""
    return _USABLE_SHARE * memory_bytes(self.model.mesh)

  @property
  def resident(self) -> int:
    """The weights, AdamW's two moments and any reference weights, which are always held."""
    variables, trained = self.model.variables, self.model.trained_collection
    frozen = bytes_per_device([x for name, x in variables.items() if name != trained])
    return frozen + self._copies * self._trained

  @property
  def checkpoint(self) -> int:
    """The bytes of one checkpoint, over all the devices."""
    trained = jax.tree.leaves(self.model.variables[self.model.trained_collection])
    return 4 * self._copies * sum(math.prod(x.shape) for x in trained)

  @property
  def longest(self) -> int:
    """The most tokens that one sequence may have."""
    sampling = self.config.sampling
    replies = sampling.max_observation_tokens if self.config.has_turns else 0
    tokens = self.config.data.max_prompt_tokens + sampling.max_new_tokens + replies
    return min(tokens, self.model.decoder.arch.context)

  def fits(self) -> bool:
    """Returns whether the stage is expected to fit, with the sizes that it has."""
    peak = self.update(self.config.micro_batch_tokens, self.model.decoder.remat)
    return peak <= memory_bytes(self.model.mesh) and self.rows_that_fit() >= 2

  def update(self, micro_batch_tokens: int, remat: bool) -> float:
    """Returns the peak bytes of an update. A sequence is never cut, so a pack holds the longest."""
    if not self.config.algorithm.has_gradient:
      return self.resident + 2 * self._trained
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
    logits = _COPIES_OF_LOGITS * 4 * chunks.tokens * (chunks.vocabulary or vocabulary)
    head = 2 * size * vocabulary * arch.width
    # A micro-batch's gradient exists beside the sum of the earlier ones.
    return (
      self.resident
      + 2 * self._trained
      + head
      + logits
      + self._encoder
      + self._layer
      + tokens * (saved + working)
    )

  def free_while_sampling(self) -> float:
    """Returns the bytes that are left for the KV cache and for the sampler's temporary arrays."""
    copies = 0
    for x in jax.tree.leaves(self.model.variables):
      whole, dtype = (
        gathered(x.sharding).shard_shape(x.shape),
        dtype_as(x, self.model.decoder.dtype),
      )
      is_copied = x.dtype != dtype or whole != x.sharding.shard_shape(x.shape)
      copies += (
        math.prod(whole) * dtype.itemsize * (is_copied or not self.config.algorithm.has_gradient)
      )
    # Weights that would take more than a third of a device stay sharded.
    memory = memory_bytes(self.model.mesh)
    return (
      memory
      - self.resident
      - (copies if copies <= memory / 3 else copies / self.model.mesh.shape["fsdp"])
    )

  def rows_that_fit(self) -> float:
    """Returns how many rows a data shard can decode at once, if they average half their limit."""
    arch, mesh, free = self.model.decoder.arch, self.model.mesh, self.free_while_sampling()
    split = math.gcd(arch.kv_heads, shard_count(mesh, "heads"))
    size = np.dtype(self.model.decoder.dtype).itemsize
    token = 2 * arch.attention_layers * arch.kv_heads // split * arch.head_width * size
    by_cache = cache_budget(self.model, free) / (
      token * self.config.sampling.max_new_tokens / 2 + arch.state_bytes
    )
    by_logits = (1 - CACHE_SHARE) * free / (2 * _COPIES_OF_LOGITS * 4 * arch.vocab_size)
    return min(by_cache, by_logits)

  @property
  def _copies(self) -> int:
    return 1 if not self.config.algorithm.has_gradient else 3 + bool(self.config.objective.kl)

  @property
  def _trained(self) -> int:
    return _float32_bytes(self.model.variables[self.model.trained_collection])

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
    if vision is None or self.config.model.freeze_encoder:
      return 0
    size = np.dtype(self.model.decoder.dtype).itemsize
    return 4096 * vision.layers * size * (6 * vision.width + 2 * vision.mlp_width)


def needs_remat(model: Model, stages: Iterable[Config]) -> bool:
  """Returns `model.remat` if it is set, or else whether some stage would not fit without remat."""
  for config in stages:
    if config.model.remat is not None:
      return config.model.remat
    memory, tokens = MemoryModel(model, config), config.micro_batch_tokens
    if memory.update(_TOKENS_WORTH_REMAT if is_auto(tokens) else tokens, False) > memory.budget:
      return True
  return False


def with_sizes(config: Config, model: Model) -> Config:
  """Returns a copy of a stage's config in which the sizes that nobody chose suit the devices.

  Args:
    config: the stage's config.
    model: the policy, with its remat already chosen. Its variables may be only shapes.
  """
  memory, is_cpu = MemoryModel(model, config), model.mesh.devices.flat[0].platform == "cpu"
  tokens = int(config.micro_batch_tokens) if is_cpu else _MAX_TOKENS
  while tokens > _MIN_TOKENS and memory.update(tokens, model.decoder.remat) > memory.budget:
    tokens //= 2
  # With ES, each row may also hold a member's noise.
  rows = int(config.sampling.max_rows) if is_cpu or not config.algorithm.has_gradient else _MAX_ROWS
  while rows > _MIN_ROWS and rows > memory.rows_that_fit():
    rows //= 2
  sized, sizes = copy_sections(config), {"micro_batch_tokens": tokens, "sampling.max_rows": rows}
  fill_unset(sized, sizes, sizes)
  return sized


def _float32_bytes(tree: Tree) -> int:
  return 4 * sum(math.prod(x.sharding.shard_shape(x.shape)) for x in jax.tree.leaves(tree))
