"""The sampler's entry: checks groups, and deals them into batches."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from rl4reason.models.model import Model
from rl4reason.models.tokenizer import Tokenizer
from rl4reason.models.unrolling import Unrolled, unroll
from rl4reason.rollouts.groups import Group, Rollout, images_in
from rl4reason.rollouts.sampling_config import SamplingConfig
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.mesh import shard_count
from rl4reason.sampling.batch import SLOT_UNIT, Batch, Sampled
from rl4reason.sampling.choice import Choice
from rl4reason.sampling.decoding import Rules
from rl4reason.sampling.image_tokens import keys_of
from rl4reason.sampling.layout import Layout, lay_out
from rl4reason.sampling.packing import bucket


def sample(
  model: Model,
  groups: Sequence[Group],
  config: SamplingConfig,
  key: jax.Array,
  numbers: Sequence[int] | None = None,
  *,
  ends_at_context: bool = False,
) -> Sampled:
  """Continues every unfinished row of `groups` from the tokens that it already has.

  A group's draws depend on `key` and on its number, which by default is its place. With several
  hosts, each passes the same groups and gets all of them back. A group that the token limit would
  take past the model's context is refused, or with `ends_at_context` is cut off there.
  """
  groups = [close_finished_rows(group, model.tokenizer) for group in groups]
  waiting = [i for i, group in enumerate(groups) if any(r.finish is None for r in group.rollouts)]
  if not waiting:
    return Sampled(groups)
  needed = dataclasses.replace(config, max_new_tokens=1) if ends_at_context else config
  for index in waiting:
    check_fits(groups[index], model, needed)
  waiting.sort(key=lambda index: len(groups[index].prompt))
  with jax.set_mesh(model.mesh):
    weights = unroll(model.decoder, model.variables, model.mesh)
  numbers = [numbers[i] for i in waiting] if numbers else waiting
  done = sample_with(weights, model, [groups[i] for i in waiting], config, key, numbers)
  for index, group in zip(waiting, done.groups, strict=True):
    groups[index] = group
  return dataclasses.replace(done, groups=groups)


def sample_with(
  weights: Unrolled,
  model: Model,
  groups: Sequence[Group],
  config: SamplingConfig,
  key: jax.Array,
  numbers: Sequence[int],
) -> Sampled:
  """`sample` from `weights`, for groups that pass `check_fits` and each have an unfinished row.

  Of B data shards, group i goes to shard i mod B. If the weights vary by row, it is one row, number
  i // B of its shard, and there are at most `config.max_rows` of those.
  """
  shape = batch_shape(model, len(groups), max(len(group.rollouts) for group in groups), config)
  size, done = shape[0] * shape[1], []
  with jax.set_mesh(model.mesh):
    rules = rules_of(model, config, key)
    for part in (slice(start, start + size) for start in range(0, len(groups), size)):
      layout = layout_of(model, weights, groups[part], shape, config)
      done.append(Batch(model, weights, groups[part], numbers[part], layout, config).finish(rules))
  tokens, slots = sum(part.tokens for part in done), sum(part.slots for part in done)
  groups = [group for part in done for group in part.groups]
  return Sampled(groups, tokens, slots, sum(part.flops for part in done))


def batch_shape(
  model: Model, groups: int, rows: int, config: SamplingConfig
) -> tuple[int, int, int]:
  """The data shards, the groups that each decodes at once, and the rows of a group."""
  shards = shard_count(model.mesh, "batch")
  return shards, min(bucket(-(-groups // shards), 1), max(1, config.max_rows // rows)), rows


def layout_of(
  model: Model,
  weights: Unrolled,
  groups: Sequence[Group],
  shape: tuple[int, int, int],
  config: SamplingConfig,
) -> Layout:
  # Beside long responses, some padding of the prompts costs less than more shapes would.
  unit = bucket(config.max_new_tokens // 4, SLOT_UNIT, per_doubling=1)
  return lay_out(groups, shape, model, unit, apart=weights.varies == "row")


def rules_of(model: Model, config: SamplingConfig, key: jax.Array) -> Rules:
  top_k = min(config.top_k, model.decoder.arch.vocab_size)
  choice = Choice(np.float32(config.temperature), np.int32(top_k), np.float32(config.top_p))
  stop_ids = np.asarray(() if config.ignore_stop_tokens else model.tokenizer.stop_ids, np.int32)
  return Rules(np.asarray(jax.random.key_data(key)), choice, stop_ids)


def close_finished_rows(group: Group, tokenizer: Tokenizer) -> Group:
  """A given row that ends in a stop token, such as a whole expert trace, needs no sampling."""

  def close(row: Rollout) -> Rollout:
    ended = row.finish is None and len(row.tokens) and row.tokens[-1] in tokenizer.stop_ids
    if not ended:
      return row
    row = dataclasses.replace(row, finish="stop_token")
    return group.partner()(row) if group.partner else row

  return dataclasses.replace(group, rollouts=tuple(map(close, group.rollouts)))


def check_fits(group: Group, model: Model, config: SamplingConfig) -> None:
  """The devices would clamp a bad id or position in silence."""
  arch = model.decoder.arch
  if not len(group.prompt):
    raise UserError("The prompt is empty; the model needs at least one token to continue from.")
  ids = np.concatenate([group.prompt, *(row.tokens for row in group.rollouts)])
  ids = ids[~np.isin(keys_of(ids), list(images_in([group])))]
  if len(outside := ids[(ids < 0) | (ids >= arch.vocab_size)]):
    raise UserError(f"Token id {outside[0]} is outside the model's {arch.vocab_size} embeddings.")
  given = len(group.prompt) + max(len(r.tokens) for r in group.rollouts if r.finish is None)
  if given + config.max_new_tokens > arch.context:
    raise UserError(
      f"A prompt of {given} tokens and {config.max_new_tokens} new ones exceed the model's "
      f"context of {arch.context}. Shorten the prompt or ask for fewer tokens."
    )
