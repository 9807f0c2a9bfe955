"""Any model's log-probabilities of given tokens: for the loss, for ratios, and from a teacher."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rl4reason.devices.compiling import compiled
from rl4reason.devices.mesh import constrain, put_batch
from rl4reason.learner import critic
from rl4reason.learner.micro_batches import PackedTokens, pack_sequences
from rl4reason.models.decoder import Decoder, Variables, head_of, with_routing
from rl4reason.models.logprobs import LogitChunks, logit_chunks, token_logprobs
from rl4reason.models.model import Model, forward_packed
from rl4reason.rewards.scoring import ScoredGroup
from rl4reason.rollouts.groups import Group, Rollout, images_in
from rl4reason.runtime.errors import UserError
from rl4reason.workdirs.identity import check_hosts_agree


class TokenOutputs(NamedTuple):
  """What the model says of each scored token. The arrays are [B, N, M], and zero at padding."""

  logprobs: jax.Array
  entropy: jax.Array  # Zero unless it was asked for.
  values: jax.Array  # Zero unless the variables have a "critic".


def logprobs(
  model: Model,
  groups: Sequence[Group | ScoredGroup],
  *,
  temperature: float | None = None,
  micro_batch_tokens: int = 2048,
) -> list[list[np.ndarray]]:
  """Returns a model's log-probability of each token that was sampled in `groups`.

  Args:
    model: the policy that sampled them, or any model with the same token ids, such as a teacher.
    groups: what `rollout`, `score` or `collect` returned.
    temperature: divides the logits. By default it is that of the groups, or 1 for greedy ones.
    micro_batch_tokens: the most tokens in one forward pass on a data shard.

  Returns:
    For each group and each of its responses, an array with an entry for every sampled token. That
    is the form which `learner.make_batch` takes for per-token advantages.
  """
  plain = [x.group if isinstance(x, ScoredGroup) else x for x in groups]
  model.check_not_donated()
  check_can_read(model, plain)
  temperatures = (
    {x.sampling.temperature or 1.0 for x in plain} if temperature is None else {temperature}
  )
  if len(temperatures) > 1 or min(temperatures, default=1) <= 0:
    raise UserError("logprobs needs one temperature, above 0. Pass temperature=.")
  rollouts = [rollout for group in plain for rollout in group.with_prompts()]
  check_hosts_agree([rollout.tokens for rollout in rollouts], "groups")
  flat, _ = sequence_logprobs(
    model,
    rollouts,
    [np.flatnonzero(rollout.sampled) for rollout in rollouts],
    temperature=min(temperatures, default=1),
    replays_routing=any(row.experts is not None for row in rollouts)
    and {x.version for x in plain} == {model.version},
    micro_batch_tokens=micro_batch_tokens,
    max_new_tokens=max((int(group.sampling.max_new_tokens) for group in plain), default=1),
  )
  remaining = iter(flat)
  return [[next(remaining) for _ in group.rollouts] for group in plain]


def sequence_logprobs(
  model: Model,
  rollouts: Sequence[Rollout],
  token_indices: Sequence[np.ndarray],
  *,
  temperature: float,
  **sizes: Any,
) -> tuple[list[np.ndarray], list[np.ndarray]]:
  """Returns the log-probabilities [M] and the critic's values [M] of each rollout's given tokens.

  `sizes` are the keywords of `pack_sequences`.
  """
  found = [np.zeros((2, len(indices)), np.float32) for indices in token_indices]
  static = model.decoder, logit_chunks(model.mesh)
  with jax.set_mesh(model.mesh):
    for packing in pack_sequences(model, rollouts, token_indices, **sizes):
      packed = put_batch(model.mesh, packing.packed)
      outputs = compute_logprobs(*static, model.variables, packed, np.float32(temperature))
      outputs = np.asarray(outputs)
      for index, part, slot in packing.slots:
        found[index][:, part] = outputs[:, *slot]
  return [x[0] for x in found], [x[1] for x in found]


@compiled(static_argnums=(0, 1))
def compute_logprobs(
  decoder: Decoder,
  chunks: LogitChunks,
  variables: Variables,
  packed: PackedTokens,
  temperature: jax.Array,
) -> jax.Array:
  """Returns log-probabilities and values as one array [2, B, N, M], which every host can read."""
  outputs = token_outputs(decoder, chunks, variables, packed, temperature)
  return constrain(jnp.stack([outputs.logprobs, outputs.values]))


def token_outputs(
  decoder: Decoder,
  chunks: LogitChunks,
  variables: Variables,
  packed: PackedTokens,
  temperature: jax.Array,
  *,
  with_entropy: bool = False,
) -> TokenOutputs:
  """Scores each token of the packs once, and hands the result to every sequence that has it."""
  tokens, is_scored = jnp.asarray(packed.tokens), jnp.asarray(packed.is_scored)
  take = jax.vmap(lambda x, indices: x[indices])
  if packed.experts is not None:
    variables = with_routing(decoder, variables, packed.experts)
  hidden = forward_packed(decoder, variables, tokens, packed.prefix_tree, packed.image_inputs)
  hidden = take(hidden, packed.parents)
  value_head = variables.get("critic")
  values = critic.values_of(value_head, hidden) if value_head else jnp.zeros(tokens.shape)
  logprobs, entropy = token_logprobs(
    hidden,
    head_of(decoder, variables),
    tokens,
    is_scored,
    temperature,
    with_entropy=with_entropy,
    chunk=chunks.tokens,
    vocab_chunk_size=chunks.vocabulary,
    known=decoder.arch.known_tokens,
  )
  index = packed.token_index
  return TokenOutputs(
    *(jnp.where(index >= 0, take(x, index), 0) for x in (logprobs, entropy, values))
  )


def check_can_read(model: Model, groups: Sequence[Group]) -> None:
  """Refuses groups whose token ids would mean something else to `model`, or exceed its context."""
  if not all(isinstance(group, Group) for group in groups):
    raise UserError("Pass the groups that `rollout`, `score` or `collect` returns.")
  ours, context = model.tokenizer, model.decoder.arch.context
  for group in groups:
    if (theirs := group.tokenizer) is None or theirs is ours:
      continue
    rows = [x for row in group.with_prompts() for x in np.split(row.tokens, row.breaks)]
    ids = [int(x) for x in np.unique(np.concatenate(rows)) if x >= 0]
    if ours.hf.convert_ids_to_tokens(ids) != theirs.hf.convert_ids_to_tokens(ids):
      raise UserError(
        "These groups were sampled with another vocabulary, so their token ids mean something "
        "else to this model. Use two models that share a tokenizer."
      )
    for image in images_in([group]).values():
      layouts = [x.processor and x.processor.layout(image.size) for x in (ours, theirs)]
      if layouts[0] != layouts[1]:
        raise UserError("This model turns the groups' images into other tokens than theirs did.")
    if (longest := max(map(len, rows))) > context:
      raise UserError(f"A rollout of {longest} tokens exceeds the model's context of {context}.")
