"""The sampler's host code: batches groups, drives the devices and watches for stop strings."""

import bisect
import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from rl4reason.models.decoder import Decoder, Variables, unroll
from rl4reason.models.model import Model
from rl4reason.models.tokenizer import Tokenizer
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.mesh import put_batch, shard_count
from rl4reason.sampling.choice import Choice
from rl4reason.sampling.decoding import decode, prefill
from rl4reason.sampling.generator import SamplingConfig
from rl4reason.sampling.responses import Finish
from rl4reason.sampling.rollouts import Group, Rollout, Source, bucket, pack

# Steps between visits to the host, which looks for stop strings and hears signals.
_STEPS_PER_CALL = 16


@dataclasses.dataclass(frozen=True)
class Sampled:
  groups: list[Group]
  tokens: int  # How many were sampled.
  slots: int  # Rows times steps that were decoded for them, idle ones included.


def sample(
  model: Model,
  groups: Sequence[Group],
  config: SamplingConfig,
  key: jax.Array,
  numbers: Sequence[int] | None = None,
) -> Sampled:
  """Continues every unfinished row of `groups` from the tokens that it already has.

  A group's draws depend on `key` and on its number, which by default is its place.
  """
  groups = [_close_finished_rows(group, model.tokenizer) for group in groups]
  waiting = [i for i, group in enumerate(groups) if any(r.finish is None for r in group.rollouts)]
  if not waiting:
    return Sampled(groups, 0, 0)
  for index in waiting:
    _check_fits(groups[index], model, config)
  waiting.sort(key=lambda index: groups[index].shared_length())
  rows = max(len(groups[index].rollouts) for index in waiting)
  shards = shard_count(model.mesh, "batch")
  count = min(bucket(len(waiting), shards), max(1, config.max_rows // rows) * shards)

  unrolled = unroll(model.decoder, model.variables)
  tokens = slots = 0
  for start in range(0, len(waiting), count):
    ids = waiting[start : start + count]
    batch, own_numbers = [groups[i] for i in ids], [numbers[i] for i in ids] if numbers else ids
    with jax.set_mesh(model.mesh):
      done = _sample_batch(model, unrolled, batch, own_numbers, (count, rows), config, key)
    for index, group in zip(ids, done.groups, strict=True):
      groups[index] = group
    tokens, slots = tokens + done.tokens, slots + done.slots
  return Sampled(groups, tokens, slots)


def _close_finished_rows(group: Group, tokenizer: Tokenizer) -> Group:
  """A given row that ends in a stop token, such as a whole expert trace, needs no sampling."""

  def close(row: Rollout) -> Rollout:
    ended = row.finish is None and len(row.tokens) and row.tokens[-1] in tokenizer.stop_ids
    return dataclasses.replace(row, finish="stop_token") if ended else row

  return Group(group.prompt, tuple(map(close, group.rollouts)))


def _check_fits(group: Group, model: Model, config: SamplingConfig) -> None:
  """The devices would clamp a bad id or position in silence."""
  arch = model.decoder.arch
  if not len(group.prompt):
    raise UserError("The prompt is empty; the model needs at least one token to continue from.")
  ids = np.concatenate([group.prompt, *(row.tokens for row in group.rollouts)])
  if len(outside := ids[(ids < 0) | (ids >= arch.vocab_size)]):
    raise UserError(f"Token id {outside[0]} is outside the model's {arch.vocab_size} embeddings.")
  given = len(group.prompt) + max(len(r.tokens) for r in group.rollouts if r.finish is None)
  if given + config.max_new_tokens > arch.context:
    raise UserError(
      f"A prompt of {given} tokens and {config.max_new_tokens} new ones exceed the model's "
      f"context of {arch.context}. Shorten the prompt or ask for fewer tokens."
    )


def _sample_batch(
  model: Model,
  unrolled: tuple[Decoder, Variables],
  groups: Sequence[Group],
  ids: Sequence[int],
  shape: tuple[int, int],
  config: SamplingConfig,
  key: jax.Array,
) -> Sampled:
  decoder, variables, mesh = model.decoder, model.variables, model.mesh
  unfinished = [_without_finished_rows(group) for group in groups]
  own = max(group.own_length() for group in unfinished)
  shared = bucket(max(group.shared_length() for group in unfinished))
  batch = pack(unfinished, *shape, shared, own and bucket(own))
  wanted = np.zeros(shape, bool)
  for p, group in enumerate(groups):
    wanted[p, : len(group.rollouts)] = [row.finish is None for row in group.rollouts]
  group_ids = put_batch(mesh, np.pad(np.asarray(ids, np.int32), (0, shape[0] - len(ids))))
  top_k = min(config.top_k, decoder.arch.vocab_size)
  choice = Choice(jnp.float32(config.temperature), jnp.int32(top_k), jnp.float32(config.top_p))
  stop_ids = np.asarray(() if config.ignore_stop_tokens else model.tokenizer.stop_ids, np.int32)

  limit = config.max_new_tokens
  past, progress = prefill(decoder, variables, *put_batch(mesh, (batch, wanted)), limit)
  string_ends: dict[tuple[int, int], int] = {}
  live = wanted
  for step in range(0, limit, _STEPS_PER_CALL):
    until = np.int32(min(step + _STEPS_PER_CALL, limit))
    progress = decode(*unrolled, past, progress, until, key, group_ids, choice, stop_ids)
    was_live, live = live, np.array(progress.live)
    if config.stop:
      tokens, length = np.array(progress.tokens), np.array(progress.length)
      for p, g in zip(*np.nonzero(was_live), strict=True):
        if end := _stop_string_end(tokens[p, g, : length[p, g]], step, config, model.tokenizer):
          string_ends[p, g], live[p, g] = end, False
      progress = dataclasses.replace(progress, live=jax.device_put(live, progress.live.sharding))
    if not live.any():
      break

  tokens, logprobs, entropy, length = map(
    np.array, (progress.tokens, progress.logprobs, progress.entropy, progress.length)
  )
  for place, end in string_ends.items():
    length[place] = end

  def continued(p: int, g: int, row: Rollout) -> Rollout:
    if not wanted[p, g]:
      return row
    finish: Finish = "length" if live[p, g] else "stop_token"
    kept = np.s_[p, g, : length[p, g]]
    source = np.full(length[p, g], Source.POLICY, np.int8)
    finish = "stop_string" if (p, g) in string_ends else finish
    return row.then(Rollout(tokens[kept], source, logprobs[kept], entropy[kept], finish))

  finished = [
    Group(group.prompt, tuple(continued(p, g, row) for g, row in enumerate(group.rollouts)))
    for p, group in enumerate(groups)
  ]
  return Sampled(finished, int(length.sum()), wanted.size * int(progress.step))


def _without_finished_rows(group: Group) -> Group:
  """Finished rows keep their places but take an open row's tokens, so that they cost nothing."""
  stand_in = next(row for row in group.rollouts if row.finish is None)
  return Group(group.prompt, tuple(stand_in if row.finish else row for row in group.rollouts))


def _stop_string_end(
  tokens: np.ndarray, searched: int, config: SamplingConfig, tokenizer: Tokenizer
) -> int | None:
  """How many of `tokens` it takes to complete a stop string; the first `searched` hold none.

  Text is searched, not ids, since one string can be tokenised in many ways.
  """
  # A token holds at least a byte, so a string that ends in the new tokens starts after this.
  start = max(0, searched - max(len(stop.encode()) for stop in config.stop))

  def stopped(end: int) -> bool:
    text = tokenizer.decode(tokens[start:end])
    return any(stop in text for stop in config.stop)

  if not stopped(len(tokens)):
    return None
  return bisect.bisect_left(range(len(tokens)), True, lo=searched, key=stopped)
