"""A group that is to be sampled, and the calls that ask for its rows' turns."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from rl4reason.models.attention.packing import common_length
from rl4reason.models.model import Model
from rl4reason.rollouts.config import SamplingConfig
from rl4reason.rollouts.groups import Group, Rollout, TokenSource, images_in
from rl4reason.runtime.errors import UserError
from rl4reason.sampling.decoding.rows import Call
from rl4reason.sampling.image_tokens import keys_of


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
  """A group to finish. Its random numbers depend on `key` and `number` alone."""

  group: Group
  key: np.ndarray  # The data of a JAX random key.
  number: int
  member: int = 0  # Which weights sample it, if they vary.
  tag: Any = None  # For the caller, to tell finished requests apart.
  # If the group was paused, what each row had sampled, by the row's index.
  turns: Mapping[int, Rollout] = dataclasses.field(default_factory=dict)


def calls_of(request: Request, model: Model, config: SamplingConfig) -> dict[int, Call]:
  """Returns the first call of each unfinished row of the request's group, by the row's index."""
  rows, context = enumerate(request.group.rollouts), model.decoder.arch.context
  return {i: next_call(request, i, row, 0, context, config) for i, row in rows if not row.finish}


def next_call(
  request: Request, index: int, rollout: Rollout, drawn: int, context: int, config: SamplingConfig
) -> Call:
  """Returns the call for a row's next turn. Its `room` is below 1 if a limit has been reached.

  Args:
    request: has the prompt, and the rows as they were given.
    index: the row's.
    rollout: the row so far.
    drawn: how many of its tokens the sampler has produced.
    context: the model's.
    config: the limits.
  """
  group = request.group
  tokens, given = np.concatenate([group.prompt, rollout.tokens]), group.rollouts[index].tokens
  gained, left = len(rollout.tokens) - len(given), config.max_new_tokens - drawn
  room = min(left, config.max_turn_tokens or left, context - len(tokens))
  room = 0 if gained - drawn > config.max_observation_tokens else room
  prefixes = [row.tokens for row in group.rollouts if row.finish is None]
  # A row's last given token is never shared, since its first decoding step reads it.
  shared = len(group.prompt) + min(
    min(common_length(given, x), len(x) - 1) if len(x) else -1 for x in prefixes
  )
  return Call(
    tokens,
    int(room),
    config,
    request.key,
    (request.number, index, gained),
    shared,
    {**group.images, **rollout.images},
    group.script[len(rollout.tokens) :],
    request.member,
  )


def with_whole_rows_closed(group: Group, stop_ids: tuple[int, ...]) -> Group:
  """Marks as finished each given row that ends in a stop token, such as a whole expert trace."""
  return dataclasses.replace(group, rollouts=tuple(closed(x, stop_ids) for x in group.rollouts))


def closed(row: Rollout, stop_ids: tuple[int, ...]) -> Rollout:
  """Returns a given row, which is finished if it ends in a stop token."""
  is_whole = row.finish is None and len(row.tokens) and row.tokens[-1] in stop_ids
  return dataclasses.replace(row, finish="stop_token") if is_whole else row


def regrouped(group: Group, played: dict[int, Rollout]) -> Group:
  """Puts finished rollouts, each of which starts with its own prompt, back into their group.

  The start that those prompts share becomes the group's prompt, and is cut from the rollouts.
  """
  prompts = [
    row.tokens[: np.argmin(np.append(row.source == TokenSource.PROMPT, False))]
    for row in played.values()
  ]
  length = min(common_length(prompts[0], x) for x in prompts)
  prompt, rows = prompts[0][:length], list(group.rollouts)
  held = next(iter(played.values())).images
  images = {key: held[key] for key in np.unique(keys_of(prompt[prompt < 0])).tolist()}
  for index, row in played.items():
    own = set(keys_of(row.tokens[length:][row.tokens[length:] < 0]).tolist())
    kept = {key: image for key, image in row.images.items() if key in own}
    rows[index] = dataclasses.replace(row.without_first(length), images=kept)
  return dataclasses.replace(group, prompt=prompt, images=images, rollouts=tuple(rows))


def check_fits(group: Group, model: Model, new_tokens: float) -> None:
  """Refuses token ids and lengths that the devices would clamp in silence."""
  arch = model.decoder.arch
  if all(row.finish for row in group.rollouts) or (group.partner and not len(group.prompt)):
    return  # A partner that sets the prompt also checks it.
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
