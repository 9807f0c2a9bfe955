"""Chooses a stage's `micro_batch_tokens`, `sampling.max_rows` and remat, and says if it fits."""

import dataclasses
import math
from collections.abc import Iterable

import jax

from rl4reason.devices.properties import memory_bytes
from rl4reason.learner.sizing import UpdateMemory, copies_held
from rl4reason.models.hf.weights import MAX_FILE_BYTES
from rl4reason.models.model import Model
from rl4reason.models.placement import copies_each_layer, sampler_shardings
from rl4reason.models.precision import dtype_as
from rl4reason.runtime.defaults import fill_unset, is_auto
from rl4reason.runtime.settings import copy_sections
from rl4reason.sampling.decoding.memory import rows_for, rows_that_fit
from rl4reason.training.config import Config

_TOKENS_WORTH_REMAT = 2048  # Remat costs a third more arithmetic, and smaller packs cost more.
_PROCESS_BYTES = 2 * 2**30  # For Python, the libraries and the compiler.
_BYTES_PER_TOKEN = 160  # On the host, in a step's rows, rollouts and batch.


@dataclasses.dataclass(frozen=True)
class MemoryModel:
  """Estimates the bytes that a stage of a run takes on each device, and on each host.

  Attributes:
    model: the policy. Its variables may be only shapes.
    config: the stage's config.
  """

  model: Model
  config: Config

  @property
  def update(self) -> UpdateMemory:
    """The estimates for a gradient step. With ES, only the weights are held."""
    config, sampling = self.config, self.config.sampling
    replies = sampling.max_observation_tokens if config.has_turns else 0
    tokens = config.data.max_prompt_tokens + sampling.max_new_tokens + replies
    copies = copies_held(config.objective) if config.algorithm.has_gradient else 1
    return UpdateMemory(self.model, copies, min(tokens, self.model.decoder.arch.context))

  @property
  def peak(self) -> float:
    """The most bytes of an update, with the sizes that the stage has."""
    if not self.config.algorithm.has_gradient:
      return self.update.resident + 2 * self.update.trained
    return self.update.peak(self.config.micro_batch_tokens, self.model.decoder.remat)

  @property
  def least(self) -> int:
    """The bytes that the stage needs on each device, however small its batches are."""
    update = self.update
    if not self.config.algorithm.has_gradient:
      return update.resident
    # AdamW's two moments are resident, but a user's own optimiser may have no state.
    moments = 2 * update.trained if self.config.optimizer.transform else 0
    return update.resident - moments + update.trained  # The last term is the gradient.

  @property
  def checkpoint(self) -> int:
    """The bytes of one checkpoint, over all the devices."""
    trained = jax.tree.leaves(self.model.variables[self.model.trained_collection])
    return 4 * self.update.copies * sum(x.size for x in trained)

  @property
  def host(self) -> int:
    """The bytes of a host's own memory, beside the devices'. They peak in loading or in saving."""
    config, variables = self.config, self.model.variables
    sizes = [
      x.size * dtype_as(x, "float32").itemsize * (name != "lora")
      for name, tree in variables.items()
      for x in jax.tree.leaves(tree)
    ]
    # An array is read whole, and then copied. A frozen base is stored a file at a time.
    loading = 2 * max(sizes) if not config.model.lora_rank else max(sizes)
    base = 2 * min(sum(sizes), MAX_FILE_BYTES) * config.model.keeps_base
    saving = self.checkpoint // len({x.process_index for x in self.model.mesh.devices.flat}) // 4
    tokens = config.prompts_per_step * config.samples_per_prompt * self.update.longest
    return _PROCESS_BYTES + max(loading, base, saving + _BYTES_PER_TOKEN * tokens)

  def fits(self) -> bool:
    """Returns whether the stage is expected to fit on the devices, with the sizes that it has."""
    rows = rows_that_fit(self.model, self.config.sampling, self.free_while_sampling())
    return self.peak <= memory_bytes(self.model.mesh) and rows >= 2

  def free_while_sampling(self) -> float:
    """Returns the bytes that are left for the KV cache and for the sampler's temporary arrays."""
    arrays, copies = jax.tree.leaves(self.model.variables), 0
    is_unstacked = copies_each_layer(self.model)
    shardings = sampler_shardings(arrays, self.model.decoder.dtype, self.model.mesh)
    for x, to in zip(arrays, shardings, strict=True):
      shape, dtype = to.shard_shape(x.shape), dtype_as(x, self.model.decoder.dtype)
      is_copied = x.dtype != dtype or shape != x.sharding.shard_shape(x.shape)
      if is_copied or is_unstacked or not self.config.algorithm.has_gradient:
        copies += math.prod(shape) * dtype.itemsize
    return memory_bytes(self.model.mesh) - self.update.resident - copies


def needs_remat(model: Model, stages: Iterable[Config]) -> bool:
  """Returns `model.remat` if it is set, or else whether some stage would not fit without remat."""
  for config in stages:
    if config.model.remat is not None:
      return config.model.remat
    update, tokens = MemoryModel(model, config).update, config.micro_batch_tokens
    tokens = _TOKENS_WORTH_REMAT if is_auto(tokens) else tokens
    if config.algorithm.has_gradient and not update.has_room(tokens, remat=False):
      return True
  return False


def with_sizes(config: Config, model: Model) -> Config:
  """Returns a copy of a stage's config in which the sizes that nobody chose suit the devices.

  Args:
    config: the stage's config.
    model: the policy, with its remat already chosen. Its variables may be only shapes.
  """
  memory, is_es = MemoryModel(model, config), not config.algorithm.has_gradient
  rows = rows_for(model, config.sampling, memory.free_while_sampling(), has_members=is_es)
  tokens = int(config.micro_batch_tokens) if is_es else memory.update.pack_tokens()
  sized, sizes = copy_sections(config), {"micro_batch_tokens": tokens, "sampling.max_rows": rows}
  fill_unset(sized, sizes, sizes)
  return sized
