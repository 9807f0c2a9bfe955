"""The log-probabilities of a prompt's own tokens, for a request with `echo`."""

import dataclasses

import jax
import numpy as np

from rl4reason.devices.compiling import compiled
from rl4reason.devices.mesh import constrain, put_batch, shard_count
from rl4reason.models.attention.packing import UNIT, bucket, pack
from rl4reason.models.attention.prefix_tree import PrefixTreeMask
from rl4reason.models.decoder import Decoder, Variables, head_of
from rl4reason.models.logprobs import log_distribution, pick
from rl4reason.models.model import Model, forward_packed
from rl4reason.rollouts.groups import Rollout
from rl4reason.sampling.decoding.rows import MAX_ALTERNATIVES, Drawn


def score_prompt(model: Model, tokens: np.ndarray) -> Drawn:
  """Returns each token's log-probability and alternatives. Those of the first mean nothing."""
  lanes = [[tokens], *[[]] * (shard_count(model.mesh, "batch") - 1)]
  size = bucket(len(tokens), UNIT, per_doubling=1)
  packs = pack(lanes, size, model.kernel, recurrence=model.decoder.arch.recurrence)
  with jax.set_mesh(model.mesh):
    inputs = put_batch(model.mesh, (packs.tokens, packs.prefix_tree))
    outputs = jax.device_get(_scores(model.decoder, model.variables, *inputs))
  logprobs, values, ids = (np.roll(x[0], 1, axis=0)[: len(tokens)] for x in outputs)
  turn = dataclasses.replace(Rollout.given(tokens), logprobs=logprobs)
  return Drawn(turn, list(zip(ids.tolist(), values.tolist(), strict=True)))


@compiled(static_argnums=0)
def _scores(
  decoder: Decoder, variables: Variables, tokens: jax.Array, prefix_tree: PrefixTreeMask
) -> list[jax.Array]:
  """Returns the next tokens' log-probabilities [B, T], and the top values and ids [B, T, K]."""
  hidden, head = (
    forward_packed(decoder, variables, tokens, prefix_tree, None),
    head_of(decoder, variables),
  )

  def of_part(part: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
    log_probs = log_distribution(part[0], head, jax.numpy.float32(1), decoder.arch.known_tokens)
    top = jax.lax.top_k(log_probs, min(MAX_ALTERNATIVES, len(head)))
    return pick(log_probs, part[1]), *top

  # The logits of a long prompt would not fit in memory at once.
  inputs = hidden, jax.numpy.roll(tokens, -1, axis=1)
  parts = tuple(x.reshape(len(x), -1, UNIT, *x.shape[2:]).swapaxes(0, 1) for x in inputs)
  outputs = jax.lax.map(of_part, parts)
  return [constrain(x.swapaxes(0, 1).reshape(*tokens.shape, *x.shape[3:])) for x in outputs]
