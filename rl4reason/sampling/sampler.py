"""The sampler's host code: batches groups, drives the devices and watches for stop strings."""

import bisect
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from rl4reason.models.cost import forward_flops, tokens_worth
from rl4reason.models.model import Model
from rl4reason.models.tokenizer import Tokenizer
from rl4reason.models.unrolling import Unrolled, unroll
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.mesh import put_batch, shard_count
from rl4reason.sampling.caches import Caches
from rl4reason.sampling.choice import Choice
from rl4reason.sampling.decoding import Drawn, Rows, Rules
from rl4reason.sampling.generator import SamplingConfig
from rl4reason.sampling.layout import Layout, lay_out, seat
from rl4reason.sampling.packing import bucket
from rl4reason.sampling.responses import Finish
from rl4reason.sampling.rollouts import Group, Rollout, Source

_STEPS_PER_VISIT = 4  # The host looks for stop strings, drops finished rows, and hears signals.
# Every shape of cache is compiled. So rows are dropped and slots added in steps of at least these,
_ROW_UNIT, _SLOT_UNIT = 8, 32
_WORTH_A_SHAPE = 5e8  # and of at least this much arithmetic for each token.


@dataclasses.dataclass(frozen=True)
class Sampled:
  groups: list[Group]
  tokens: int = 0  # How many were sampled.
  slots: int = 0  # Rows times steps that were decoded for them, idle ones included.
  flops: float = 0.0  # Needed for them and their prompts.


def sample(
  model: Model,
  groups: Sequence[Group],
  config: SamplingConfig,
  key: jax.Array,
  numbers: Sequence[int] | None = None,
) -> Sampled:
  """Continues every unfinished row of `groups` from the tokens that it already has.

  A group's draws depend on `key` and on its number, which by default is its place. With several
  hosts, each passes the same groups and gets all of them back.
  """
  groups = [_close_finished_rows(group, model.tokenizer) for group in groups]
  waiting = [i for i, group in enumerate(groups) if any(r.finish is None for r in group.rollouts)]
  if not waiting:
    return Sampled(groups)
  for index in waiting:
    check_fits(groups[index], model, config)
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
      done.append(_Batch(model, weights, groups[part], numbers[part], shape, config).finish(rules))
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
  unit = bucket(config.max_new_tokens // 4, _SLOT_UNIT, per_doubling=1)
  return lay_out(
    groups, shape, model.decoder.arch, model.kernel, unit, apart=weights.varies == "row"
  )


def rules_of(model: Model, config: SamplingConfig, key: jax.Array) -> Rules:
  top_k = min(config.top_k, model.decoder.arch.vocab_size)
  choice = Choice(np.float32(config.temperature), np.int32(top_k), np.float32(config.top_p))
  stop_ids = np.asarray(() if config.ignore_stop_tokens else model.tokenizer.stop_ids, np.int32)
  return Rules(np.asarray(jax.random.key_data(key)), choice, stop_ids)


def first_rows(layout: Layout) -> Rows:
  """With their numbers and scripts yet to be filled in."""
  numbers, script = (np.zeros((*layout.open.shape, n), np.int32) for n in (2, _STEPS_PER_VISIT))
  return Rows(layout.last.copy(), layout.open.copy(), numbers, script)


class _Batch:
  """Groups that are decoded together. Arrays are [B, P x G, ...], by `layout.seat`."""

  def __init__(
    self,
    model: Model,
    weights: Unrolled,
    groups: Sequence[Group],
    numbers: Sequence[int],
    shape: tuple[int, int, int],
    config: SamplingConfig,
  ) -> None:
    self._model, self._groups, self._shape, self._config = model, groups, shape, config
    self._weights = weights
    self._layout = layout = layout_of(model, weights, groups, shape, config)
    size = layout.open.shape
    self._rows = first_rows(layout)
    self._script = np.full((*size, config.max_new_tokens + _STEPS_PER_VISIT), -1, np.int32)
    for index, (number, group) in enumerate(zip(numbers, groups, strict=True)):
      for g, row in enumerate(group.rollouts):
        place = seat(index, g, shape)
        ahead = group.script[len(row.tokens) :][: config.max_new_tokens]
        self._rows.numbers[place] = number, g
        self._script[place][: len(ahead)] = ahead
    slots = (*size, config.max_new_tokens)
    self._drawn = Drawn(*(np.zeros(slots, x) for x in (np.int32, np.float32, np.float32, bool)))
    self._finishes: dict[tuple[int, int], Finish] = {}

  def finish(self, rules: Rules) -> Sampled:
    model, limit = self._model, self._config.max_new_tokens
    caches = Caches(model, self._weights, self._layout)
    shards, decoded = np.arange(self._shape[0])[:, None], 0
    row_unit = max(_ROW_UNIT, tokens_worth(model.decoder.arch, _WORTH_A_SHAPE))
    for start in range(0, limit, _STEPS_PER_VISIT):
      live, end = self._rows.live[shards, caches.seats], min(start + _STEPS_PER_VISIT, limit)
      if not live.any():
        break
      count = min(live.shape[1], bucket(int(live.sum(1).max()), row_unit))
      slots = min(limit, bucket(end, _SLOT_UNIT))
      if (count, slots) != (live.shape[1], caches.slots):
        caches.keep(np.argsort(~live, axis=1, stable=True)[:, :count].astype(np.int32), slots)
      held, steps = (shards, caches.seats), []
      self._rows.script[:] = self._script[..., start : start + _STEPS_PER_VISIT]
      rows = put_batch(model.mesh, jax.tree.map(lambda x, held=held: x[held], self._rows))
      for step in range(start, end):
        rows, drawn = caches.step(rows, rules, step)
        steps.append(drawn)
      drawn = jax.tree.map(lambda *xs: np.stack(xs, -1), *jax.device_get(steps))
      decoded += drawn.tokens.size
      self._take(drawn, held, start, rules.stop_ids)
    return self._result(decoded)

  def _take(self, new: Drawn, held: Any, step: int, stop_ids: np.ndarray) -> None:
    """Stores the tokens since `step`, and ends the rows that have stopped."""
    drawn, rows, config = self._drawn, self._rows, self._config
    for stored, part in zip(jax.tree.leaves(drawn), jax.tree.leaves(new), strict=True):
      stored[(*held, slice(step, step + part.shape[-1]))] = part
    rows.last[held] = new.tokens[..., -1]
    stopped = np.zeros_like(rows.live)
    stopped[held] = (np.isin(new.tokens, stop_ids) & new.real).any(-1)
    self._finishes |= dict.fromkeys(zip(*np.nonzero(stopped), strict=True), "stop_token")
    for place in zip(*np.nonzero(rows.live), strict=True) if config.stop else ():
      tokens = drawn.tokens[place][: drawn.real[place].sum()]
      if end := _stop_string_end(tokens, step, config, self._model.tokenizer):
        drawn.real[place][end:], stopped[place], self._finishes[place] = False, True, "stop_string"
    rows.live[stopped] = False

  def _result(self, decoded: int) -> Sampled:
    drawn, packs = self._drawn, self._layout.packs
    groups, seen = [], packs.seen
    for index, group in enumerate(self._groups):
      rollouts = list(group.rollouts)
      for g, row in enumerate(rollouts):
        if row.finish is None:
          place = seat(index, g, self._shape)
          length, finish = int(drawn.real[place].sum()), self._finishes.get(place, "length")
          kept = (*place, slice(length))
          own = self._script[kept] < 0
          source = np.where(own, np.int8(Source.POLICY), np.int8(Source.OBSERVATION))
          scores = drawn.logprobs[kept] * own, drawn.entropy[kept] * own
          new = Rollout(drawn.tokens[kept], source, *scores, finish)
          rollouts[g] = row.then(new)
          seen += length * (len(group.prompt) + len(row.tokens)) + length * (length - 1) // 2
      groups.append(dataclasses.replace(group, rollouts=tuple(rollouts)))
    tokens = int(drawn.real.sum())
    flops = forward_flops(self._model.decoder.arch, packs.count + tokens, seen, tokens)
    return Sampled(groups, tokens, decoded, flops)


def _close_finished_rows(group: Group, tokenizer: Tokenizer) -> Group:
  """A given row that ends in a stop token, such as a whole expert trace, needs no sampling."""

  def close(row: Rollout) -> Rollout:
    ended = row.finish is None and len(row.tokens) and row.tokens[-1] in tokenizer.stop_ids
    return dataclasses.replace(row, finish="stop_token") if ended else row

  return dataclasses.replace(group, rollouts=tuple(map(close, group.rollouts)))


def check_fits(group: Group, model: Model, config: SamplingConfig) -> None:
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
