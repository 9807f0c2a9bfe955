"""Packs training sequences into micro-batches, each with one pack for every data shard.

Axis letters are those of `devices/arrays.py`.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import flax.struct
import numpy as np

from rl4reason.devices.arrays import Array
from rl4reason.devices.mesh import shard_count
from rl4reason.learner.batch import TrainBatch, token_weights
from rl4reason.learner.objectives import Imitation
from rl4reason.models.architecture import Architecture, forward_flops
from rl4reason.models.attention.packing import Packs, bucket, divide, pack, pack_size
from rl4reason.models.attention.prefix_tree import PrefixTreeMask
from rl4reason.models.model import Model
from rl4reason.models.vision.inputs import ImageInputs
from rl4reason.rollouts.groups import Rollout, TokenSource
from rl4reason.sampling.image_tokens import image_inputs_of_packs


@flax.struct.dataclass
class PackedTokens:
  """The inputs of a forward pass, in which a prefix that sequences share is stored once."""

  tokens: Array  # [B, T]
  parents: Array  # [B, T], the index of the token whose hidden state predicts this one.
  is_scored: Array  # [B, T], whether any sequence needs this token's log-probability.
  token_index: Array  # [B, N, M], the index in the pack of a sequence's tokens, or -1 for padding.
  prefix_tree: PrefixTreeMask
  image_inputs: ImageInputs | None
  experts: Array | None = None  # [B, T, L, active], those that the sampler chose, or -1.


@flax.struct.dataclass
class MicroBatch:
  """Packed tokens, with what the loss needs for each. The arrays are [B, N, M], zero at padding."""

  packed: PackedTokens
  is_expert: Array
  advantages: Array
  weights: Array
  entropy_weights: Array
  sampler_logprobs: Array
  old_logprobs: Array
  reference_logprobs: Array
  old_values: Array
  returns: Array


class Packing(NamedTuple):
  """One micro-batch's tokens, with where each sequence went."""

  packed: PackedTokens
  # A rollout's index, some of its scored tokens, and their place in a [B, N, M] array.
  slots: list[tuple[int, slice, tuple[int, int, slice]]]
  flops: float  # Of the forward pass.

  def gather(self, by_sequence: Sequence[np.ndarray | None]) -> np.ndarray:
    """Lays each sequence's values [M] out as a float32 array [B, N, M]. None gives zeros."""
    values = np.zeros(self.packed.token_index.shape, np.float32)
    for index, part, slot in self.slots:
      if (own := by_sequence[index]) is not None:
        values[slot] = own[part]
    return values


class _Branch(NamedTuple):
  """The part of a rollout that the model read as one sequence. Most rollouts have only one."""

  rollout: int
  tokens: np.ndarray
  scored: np.ndarray  # Indices into `tokens`.
  part: slice  # Which of the rollout's scored tokens those are.
  experts: np.ndarray | None


def _branches_of(index: int, rollout: Rollout, scored: np.ndarray) -> Iterator[_Branch]:
  for start, end in itertools.pairwise([0, *rollout.breaks, len(rollout.tokens)]):
    if len(own := scored[part := slice(*np.searchsorted(scored, [start, end]))]):
      experts = None if rollout.experts is None else rollout.experts[start:end]
      yield _Branch(index, rollout.tokens[start:end], own - start, part, experts)


def pack_sequences(
  model: Model,
  rollouts: Sequence[Rollout],
  token_indices: Sequence[np.ndarray],
  *,
  micro_batch_tokens: int,
  max_new_tokens: int,
  replays_routing: bool = False,
  worst_case: bool = False,
) -> Iterator[Packing]:
  """Packs the rollouts that have any token to score, one micro-batch at a time.

  Args:
    model: gives the architecture, the mesh and the attention kernel. Of its weights, only a frozen
      image encoder's are read.
    rollouts: sequences from the start of their prompts.
    token_indices: for each of them, the indices [M] of the tokens to score.
    micro_batch_tokens: the most tokens in a pack, unless one sequence is longer.
    max_new_tokens: the sampler's limit, to which M is padded.
    replays_routing: whether a mixture sends tokens to the experts that the sampler chose.
    worst_case: pads the packs to the largest shapes that shorter responses could give, for a plan.
  """
  if not (needed := [i for i, indices in enumerate(token_indices) if len(indices)]):
    return
  arch, shards, kernel = model.decoder.arch, shard_count(model.mesh, "batch"), model.kernel
  # N and M follow from the settings, so that T alone tells one compiled shape from another.
  width = bucket(max(max_new_tokens, *map(len, token_indices)))
  count = max(64, 16 * micro_batch_tokens // width)
  branches = [x for i in needed for x in _branches_of(i, rollouts[i], token_indices[i])]
  sequences = [branch.tokens for branch in branches]
  images = {key: image for i in needed for key, image in rollouts[i].images.items()}
  members, size = divide(
    sequences, arch, kernel, tokens=micro_batch_tokens, rows=count, shards=shards
  )
  if worst_case and len(members) > shards:
    size = max(size, pack_size(arch, micro_batch_tokens, micro_batch_tokens))
  for start in range(0, len(members), shards):
    by_shard = members[start : start + shards]
    lanes = [[sequences[i] for i in own] for own in by_shard]
    packs = pack(lanes, size, kernel, recurrence=arch.recurrence, worst_case=worst_case)
    is_scored = np.zeros(packs.tokens.shape, bool)
    token_index, slots = np.full((shards, count, width), -1, np.int32), []
    for shard, own in enumerate(by_shard):
      for row, (i, path) in enumerate(zip(own, packs.paths[shard], strict=True)):
        scored, slot = path[branches[i].scored], (shard, row, slice(len(branches[i].scored)))
        slots.append((branches[i].rollout, branches[i].part, slot))
        is_scored[shard, scored], token_index[slot] = True, scored
    image_inputs = image_inputs_of_packs(packs, images, model)
    experts = (
      _routing(packs, [[branches[i] for i in own] for own in by_shard], arch)
      if replays_routing
      else None
    )
    packed = PackedTokens(
      packs.tokens, packs.parents, is_scored, token_index, packs.prefix_tree, image_inputs, experts
    )
    yield Packing(packed, slots, forward_flops(arch, packs.count, packs.seen, int(is_scored.sum())))


def _routing(
  packs: Packs, lanes: Sequence[Sequence[_Branch]], arch: Architecture
) -> np.ndarray | None:
  """Returns the experts [B, T, L, active] of the packs' tokens, if the sampler recorded any."""
  experts = None
  for shard, (own, paths) in enumerate(zip(lanes, packs.paths, strict=True)):
    for branch, path in zip(own, paths, strict=True):
      if (chosen := branch.experts) is None or not arch.experts:
        continue
      if chosen.shape[1:] != (arch.layers, arch.experts.active):  # Another model sampled it.
        continue
      if experts is None:
        experts = np.full((*packs.tokens.shape, *chosen.shape[1:]), -1, chosen.dtype)
      known = np.flatnonzero(chosen[:, 0, 0] >= 0)  # Each one's step read the token before it.
      experts[shard, path[known - 1]] = chosen[known]
  return experts


def micro_batches(
  model: Model,
  batch: TrainBatch,
  imitation: Imitation | None,
  micro_batch_tokens: int,
  *,
  worst_case: bool = False,
) -> Iterator[tuple[MicroBatch, float]]:
  """Yields a batch's micro-batches as host arrays, each with the FLOPs of its forward pass."""
  sequences, weights = batch.sequences, token_weights(batch, imitation)
  is_expert = [x.rollout.source[x.token_index] == TokenSource.EXPERT for x in sequences]
  packings = pack_sequences(
    model,
    [x.rollout for x in sequences],
    [x.token_index for x in sequences],
    micro_batch_tokens=micro_batch_tokens,
    max_new_tokens=batch.max_new_tokens,
    replays_routing=True,
    worst_case=worst_case,
  )
  for packing in packings:
    gather = packing.gather
    micro_batch = MicroBatch(
      packing.packed,
      is_expert=gather(is_expert) > 0,
      advantages=gather([x.advantages for x in sequences]),
      weights=gather([loss for loss, _ in weights]),
      entropy_weights=gather([entropy for _, entropy in weights]),
      sampler_logprobs=gather([x.sampler_logprobs for x in sequences]),
      old_logprobs=gather([x.old_logprobs for x in sequences]),
      reference_logprobs=gather([x.reference_logprobs for x in sequences]),
      old_values=gather([x.old_values for x in sequences]),
      returns=gather([x.returns for x in sequences]),
    )
    yield micro_batch, packing.flops
