"""One response while it is being sampled: its tokens, its turns, and when each of them ends."""

import bisect
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl4reason.models.attention.packing import common_length
from rl4reason.models.model import Model
from rl4reason.models.tokenizer import Tokenizer
from rl4reason.rollouts.config import SamplingConfig
from rl4reason.rollouts.groups import Group, Partner, Rollout, TokenSource
from rl4reason.rollouts.responses import Finish
from rl4reason.sampling.decoding.pages import RowCache
from rl4reason.sampling.image_tokens import Images, positions_of


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
  """A group to finish. Its random numbers depend on `key` and `number` alone."""

  group: Group
  key: np.ndarray  # The data of a JAX random key.
  number: int
  member: int = 0  # Which weights sample it, if they vary.
  tag: Any = None  # For the caller, to tell finished requests apart.


class Row:
  """The unfinished rollout `index` of a request's group.

  Attributes:
    rollout: the rollout at the start of the present turn, or the final one once it has a `finish`.
    length: the number of tokens so far, with the prompt's.
    room: how many more the present turn may have.
    last: the last token, which the next decoding step reads.
    position: its rotary position, which images can make lower than its index.
    cache: what the model remembers of the row, or None while it waits.
  """

  length: int
  room: int
  last: int
  position: int
  cache: RowCache | None = None

  def __init__(
    self, request: Request, index: int, shared: int, model: Model, config: SamplingConfig
  ) -> None:
    """Starts the first turn. The group's unfinished rows all begin with `shared` equal tokens."""
    self.request, self.index, self._model, self._config = request, index, model, config
    self._group = group = request.group
    self.rollout = group.rollouts[index]
    self._partner: Partner | None = group.partner() if group.partner else None
    self._given, self._drawn = len(self.rollout.tokens), 0
    self._begin_turn()
    # The last given token is not among them, since the first decoding step reads it.
    self.segments = np.split(self.sequence()[:-1], [shared])

  @property
  def gained(self) -> int:
    """The number of tokens, sampled or observed, after those that the row was given."""
    return self.length - len(self._group.prompt) - self._given

  @property
  def images(self) -> Images:
    return {**self._group.images, **self.rollout.images}

  def sequence(self) -> np.ndarray:
    """Returns all the token ids so far, from the start of the prompt."""
    turn = np.array(self._tokens, np.int64)
    return np.concatenate([self._group.prompt, self.rollout.tokens, turn])

  def positions(self) -> np.ndarray:
    """Returns the rotary positions of `sequence`, [T] or [T, A]."""
    return positions_of(self.sequence(), self.images, self._model)

  def script(self, count: int) -> Sequence[int] | np.ndarray:
    """Returns up to `count` next tokens that the task forces, with -1 where the policy chooses."""
    start = self.length - len(self._group.prompt)
    return self._group.script[start : start + count]

  def take(self, tokens: list[int], logprobs: list[float], entropy: list[float]) -> int:
    """Appends a chunk's tokens up to any stop string, and returns how many that is.

    If they end the turn, the partner answers it, and the cache forgets what the partner cut off.
    """
    searched, config, tokenizer = len(self._tokens), self._config, self._model.tokenizer
    assert self.cache
    self.cache.state_length += len(tokens)
    self._tokens += tokens
    finish: Finish | None = "length" if len(tokens) == self.room else None
    if not config.ignore_stop_tokens and tokens[-1] in tokenizer.stop_ids:
      finish = "stop_token"
    if config.stop and (end := _stop_string_end(self._tokens, searched, config.stop, tokenizer)):
      del self._tokens[end:]
      finish = "stop_string"
    count = len(self._tokens) - searched
    self._logprobs += logprobs[:count]
    self._entropy += entropy[:count]
    self.length, self.room, self.last = self.length + count, self.room - count, self._tokens[-1]
    self.position += count
    self.cache.length = self._end_turn(finish) if finish else self.length - 1
    return count

  def _begin_turn(self) -> None:
    self._tokens: list[int] = []
    self._logprobs: list[float] = []
    self._entropy: list[float] = []
    sequence = self.sequence()
    self.length, self.last, self.room = len(sequence), int(sequence[-1]), self._room(self.rollout)
    self.position = int(self.positions()[-1].flat[0])

  def _end_turn(self, finish: Finish) -> int:
    """Returns how many of the cached tokens the next turn, if there is one, still begins with."""
    forced = self._group.script[len(self.rollout.tokens) :][: len(self._tokens)]
    is_own = np.ones(len(self._tokens), bool)
    is_own[: len(forced)] = np.asarray(forced) < 0
    source = np.where(is_own, np.int8(TokenSource.POLICY), np.int8(TokenSource.OBSERVATION))
    logprobs, entropy = (np.array(x, np.float32) * is_own for x in (self._logprobs, self._entropy))
    turn = Rollout(np.array(self._tokens, np.int64), source, logprobs, entropy, finish)
    self._drawn += len(self._tokens)
    self.rollout = ended = self.rollout.then(turn)
    if self._partner:
      self.rollout = answered = self._partner(ended)
      if answered.finish is None and self._room(answered) < 1:
        self.rollout = dataclasses.replace(ended, finish="length", environment=answered.environment)
    if self.rollout.finish:
      return 0
    self._begin_turn()
    kept = common_length(ended.tokens, self.rollout.tokens)
    return min(len(self._group.prompt) + min(kept, len(ended.tokens) - 1), self.length - 1)

  def _room(self, rollout: Rollout) -> int:
    """Returns how many tokens the row may draw in a turn that follows `rollout`."""
    config, length = self._config, len(self._group.prompt) + len(rollout.tokens)
    if len(rollout.tokens) - self._given - self._drawn > config.max_observation_tokens:
      return 0
    left = config.max_new_tokens - self._drawn
    return min(left, config.max_turn_tokens or left, self._model.decoder.arch.context - length)


def rows_of(request: Request, model: Model, config: SamplingConfig) -> list[Row]:
  """Returns a row for each unfinished rollout of the request's group."""
  group = request.group
  given = {
    index: np.concatenate([group.prompt, rollout.tokens])[:-1]
    for index, rollout in enumerate(group.rollouts)
    if rollout.finish is None
  }
  first = next(iter(given.values()), group.prompt)
  shared = min((common_length(first, tokens) for tokens in given.values()), default=0)
  return [Row(request, index, shared, model, config) for index in given]


def _stop_string_end(
  tokens: list[int], searched: int, stops: Sequence[str], tokenizer: Tokenizer
) -> int | None:
  """Returns how many of `tokens` it takes to complete a stop string; the first `searched` do not.

  Text is searched, not ids, since one string can be tokenised in many ways.
  """
  # A token holds at least a byte, so a string that ends in the new tokens starts after this.
  start = max(0, searched - max(len(stop.encode()) for stop in stops))

  def stopped(end: int) -> bool:
    text = tokenizer.decode(tokens[start:end])
    return any(stop in text for stop in stops)

  if not stopped(len(tokens)):
    return None
  return bisect.bisect_left(range(len(tokens)), True, lo=searched, key=stopped)
