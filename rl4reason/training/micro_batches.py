"""From weighted rows to the learner's micro-batches: one pack for each data shard.

Axes: B packs, T tokens of a pack, N rows in it, L trained tokens of a row.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import flax.struct
import numpy as np

from rl4reason.models.cost import forward_flops
from rl4reason.models.model import Model
from rl4reason.models.packed.forest import Forest
from rl4reason.runtime.mesh import shard_count
from rl4reason.sampling.packing import bucket, divide, pack
from rl4reason.sampling.rollouts import Rollout
from rl4reason.training.config import Config


class Row(NamedTuple):
  whole: Rollout  # From the start of the prompt.
  advantage: float
  weight: float  # From `objectives.row_weights`.


@flax.struct.dataclass
class MicroBatch:
  tokens: Any  # [B, T]
  parents: Any  # [B, T], the place of the token whose hidden state predicts this one
  trained: Any  # [B, T], whether any row has a loss on it
  forest: Forest
  advantage: Any  # [B, N]
  weight: Any  # [B, N]
  places: Any  # [B, N, L], where in the pack a row's trained tokens lie; -1 is padding
  sampled: Any  # [B, N, L], log-probabilities by the sampler
  old: Any  # [B, N, L], by the trainer at the rollout weights
  reference: Any  # [B, N, L]


def micro_batches(
  rows: Sequence[Row], model: Model, config: Config
) -> Iterator[tuple[MicroBatch, float]]:
  """Host arrays, each with the arithmetic that its forward pass needs."""
  if not rows:
    return
  arch, shards = model.decoder.arch, shard_count(model.mesh, "batch")
  # N and L follow from the config, so that T alone tells one compiled shape from another.
  longest = max(config.sampling.max_new_tokens, *(row.whole.sampled.sum() for row in rows))
  width = bucket(int(longest))
  in_update = config.prompts_per_step * config.samples_per_prompt // config.mini_batches
  count = min(in_update, max(64, 16 * config.micro_batch_tokens // width))
  sequences = [row.whole.tokens for row in rows]
  dealt, size = divide(
    sequences, arch, model.kernel, tokens=config.micro_batch_tokens, rows=count, shards=shards
  )
  for start in range(0, len(dealt), shards):
    lanes = dealt[start : start + shards]
    packs = pack([[sequences[i] for i in lane] for lane in lanes], size, model.kernel)
    trained = np.zeros(packs.tokens.shape, bool)
    advantage, weight = np.zeros((2, shards, count), np.float32)
    sampled, zeros = np.zeros((2, shards, count, width), np.float32)
    places = np.full(sampled.shape, -1, np.int32)
    for b, lane in enumerate(lanes):
      for n, (index, path) in enumerate(zip(lane, packs.paths[b], strict=True)):
        whole, advantage[b, n], weight[b, n] = rows[index]
        own = path[whole.sampled]
        trained[b, own], places[b, n, : len(own)] = True, own
        sampled[b, n, : len(own)] = whole.logprobs[whole.sampled]
    by_token = packs.tokens, packs.parents, trained, packs.forest
    micro = MicroBatch(*by_token, advantage, weight, places, sampled, old=zeros, reference=zeros)
    yield micro, forward_flops(arch, packs.count, packs.seen, int(trained.sum()))
