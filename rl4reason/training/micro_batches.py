"""From weighted rows to the learner's micro-batches: one pack for each data shard.

Axes: B packs, T tokens of a pack, N rows in it, L trained tokens of a row.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import flax.struct
import numpy as np

from rl4reason.models.cost import forward_flops
from rl4reason.models.model import Model
from rl4reason.models.packed.prefix_tree import PrefixTreeMask
from rl4reason.models.vision.inputs import ImageInputs
from rl4reason.rollouts.groups import TokenSource
from rl4reason.runtime.mesh import shard_count
from rl4reason.sampling.image_tokens import image_inputs_of_packs
from rl4reason.sampling.packing import bucket, divide, pack
from rl4reason.training.config import Config
from rl4reason.training.rows import Row


@flax.struct.dataclass
class MicroBatch:
  tokens: Any  # [B, T]
  parents: Any  # [B, T], the place of the token whose hidden state predicts this one
  trained: Any  # [B, T], whether any row has a loss on it
  prefix_tree: PrefixTreeMask
  image_inputs: ImageInputs | None
  places: Any  # [B, N, L], where in the pack a row's trained tokens lie; -1 is padding
  expert: Any  # [B, N, L], which of those the expert wrote
  advantage: Any  # [B, N, L], as are all below
  weight: Any
  entropy_weight: Any
  sampled: Any  # Log-probabilities by the sampler,
  old: Any  # by the trainer at the rollout weights,
  reference: Any  # and by the reference.
  values: Any  # The critic's, at the rollout weights,
  returns: Any  # and its targets.


def micro_batches(
  rows: Sequence[Row], model: Model, config: Config
) -> Iterator[tuple[MicroBatch, float]]:
  """Host arrays, each with the arithmetic that its forward pass needs."""
  if not rows:
    return
  arch, shards = model.decoder.arch, shard_count(model.mesh, "batch")
  # N and L follow from the config, so that T alone tells one compiled shape from another.
  longest = max(config.sampling.max_new_tokens, *(len(row.trained) for row in rows))
  width = bucket(longest)
  in_update = config.prompts_per_step * config.samples_per_prompt // config.mini_batches
  count = min(in_update, max(64, 16 * config.micro_batch_tokens // width))
  sequences = [row.whole.tokens for row in rows]
  images = {key: image for row in rows for key, image in row.whole.images.items()}
  dealt, size = divide(
    sequences, arch, model.kernel, tokens=config.micro_batch_tokens, rows=count, shards=shards
  )
  for start in range(0, len(dealt), shards):
    lanes = dealt[start : start + shards]
    packs = pack([[sequences[i] for i in lane] for lane in lanes], size, model.kernel)
    trained = np.zeros(packs.tokens.shape, bool)
    advantage, weight, entropy_weight, sampled, zeros = np.zeros(
      (5, shards, count, width), np.float32
    )
    places, expert = np.full(zeros.shape, -1, np.int32), np.zeros(zeros.shape, bool)
    for b, lane in enumerate(lanes):
      for n, (index, path) in enumerate(zip(lane, packs.paths[b], strict=True)):
        row = rows[index]
        own, at = path[row.trained], np.s_[b, n, : len(row.trained)]
        trained[b, own], places[at] = True, own
        advantage[at], weight[at] = row.advantage, row.weight
        entropy_weight[at] = row.entropy_weight
        sampled[at] = row.whole.logprobs[row.trained]
        expert[at] = row.whole.source[row.trained] == TokenSource.EXPERT
    by_token = (
      packs.tokens,
      packs.parents,
      trained,
      packs.prefix_tree,
      image_inputs_of_packs(packs, images, model),
    )
    micro = MicroBatch(
      *by_token, places, expert, advantage, weight, entropy_weight, sampled, *[zeros] * 4
    )
    yield micro, forward_flops(arch, packs.count, packs.seen, int(trained.sum()))
