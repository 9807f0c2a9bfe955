"""Samples a list of groups with the decode engine, after checking that they fit the model."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from rl4reason.models.model import Model
from rl4reason.models.tokenizer import Tokenizer
from rl4reason.rollouts.config import SamplingConfig
from rl4reason.rollouts.groups import Group, Rollout, images_in
from rl4reason.runtime.errors import UserError
from rl4reason.sampling.decoding.engine import Engine, EngineStats
from rl4reason.sampling.decoding.rows import Request
from rl4reason.sampling.decoding.sizes import Tuning
from rl4reason.sampling.image_tokens import keys_of


class Sampled(NamedTuple):
  """Finished groups, and what it took to sample them."""

  groups: list[Group]
  stats: EngineStats


def sample(
  model: Model,
  groups: Sequence[Group],
  config: SamplingConfig,
  key: jax.Array,
  tuning: Tuning | None = None,
) -> Sampled:
  """Continues every unfinished row of `groups` from the tokens that it already has.

  Args:
    model: the policy.
    groups: with several hosts, each passes the same ones and gets all of them back.
    config: the temperature and the limits.
    key: a JAX random key. A group's random numbers depend on it and on the group's index.
    tuning: by default, the one that suits the devices.
  """
  engine = Engine(model, config, tuning=tuning)
  engine.submit(requests_for(model, groups, config, key))
  by_number = {request.number: group for finished in engine.run() for request, group in finished}
  return Sampled([by_number[number] for number in range(len(groups))], engine.stats)


def requests_for(
  model: Model,
  groups: Sequence[Group],
  config: SamplingConfig,
  key: jax.Array,
  first_number: int = 0,
  tag: Any = None,
) -> list[Request]:
  """Checks the groups, and returns requests for them that are numbered from `first_number`."""
  requests, data = [], np.asarray(jax.random.key_data(key))
  for number, given in enumerate(groups, first_number):
    group = close_finished_rows(given, model.tokenizer)
    if any(rollout.finish is None for rollout in group.rollouts):
      check_fits(group, model, config.max_new_tokens)
    requests.append(Request(group, data, number, tag=tag))
  return requests


def close_finished_rows(group: Group, tokenizer: Tokenizer) -> Group:
  """Marks as finished each given row that ends in a stop token, such as a whole expert trace."""

  def close(row: Rollout) -> Rollout:
    ended = row.finish is None and len(row.tokens) and row.tokens[-1] in tokenizer.stop_ids
    if not ended:
      return row
    row = dataclasses.replace(row, finish="stop_token")
    return group.partner()(row) if group.partner else row

  return dataclasses.replace(group, rollouts=tuple(map(close, group.rollouts)))


def check_fits(group: Group, model: Model, new_tokens: int) -> None:
  """Refuses token ids and lengths that the devices would clamp in silence."""
  arch = model.decoder.arch
  if not len(group.prompt):
    raise UserError("The prompt is empty; the model needs at least one token to continue from.")
  ids = np.concatenate([group.prompt, *(row.tokens for row in group.rollouts)])
  ids = ids[~np.isin(keys_of(ids), list(images_in([group])))]
  if len(outside := ids[(ids < 0) | (ids >= arch.vocab_size)]):
    raise UserError(f"Token id {outside[0]} is outside the model's {arch.vocab_size} embeddings.")
  given = len(group.prompt) + max(len(r.tokens) for r in group.rollouts if r.finish is None)
  if given + new_tokens > arch.context:
    raise UserError(
      f"A prompt of {given} tokens and {new_tokens} new ones exceed the model's "
      f"context of {arch.context}. Shorten the prompt or ask for fewer tokens."
    )
