"""One turn while it is being sampled: what it was given, its tokens so far, and when it ends."""

import bisect
import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from rl4reason.models.attention.packing import common_length
from rl4reason.models.model import Model
from rl4reason.models.tokenizer import Tokenizer
from rl4reason.rollouts.config import SamplingConfig
from rl4reason.rollouts.groups import Rollout, Tokens, TokenSource
from rl4reason.rollouts.responses import Finish
from rl4reason.sampling.decoding.pages import RowCache
from rl4reason.sampling.image_tokens import Images, positions_of

_IMAGE_CHARACTERS = 2**19 - 1  # A prime, above any vocabulary.
MAX_ALTERNATIVES = 20  # The most likely tokens that can be listed beside each sampled one.


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
  """Asks for one turn. Its random numbers depend on `key` and `counters` alone.

  Attributes:
    tokens: the ids to continue from.
    room: the most tokens to draw, at least 1.
    config: the temperature, the truncation and the stop strings.
    key: the data of a JAX random key.
    counters: the group's number, the row's, and the place of the first token to draw.
    shared: how many of `tokens` other rows begin with too. They get pages of their own.
    images: those that `tokens` refer to.
    script: tokens that the task forces on the turn, with -1 where the policy chooses.
    member: which weights sample it, if they vary.
    lists_alternatives: whether to record the most likely tokens at each place.
  """

  tokens: np.ndarray
  room: int
  config: SamplingConfig
  key: np.ndarray
  counters: tuple[int, int, int]
  shared: int = 0
  images: Images = dataclasses.field(default_factory=dict)
  script: Tokens = ()
  member: int = 0
  lists_alternatives: bool = False


class Drawn(NamedTuple):
  """A turn so far. It is over once `turn` has a `finish`."""

  turn: Rollout
  alternatives: Sequence[tuple[list[int], list[float]]]  # Each place's ids and log-probabilities.


class Row:
  """A call that the engine is working on. Rows of one `group` are put on one shard.

  Attributes:
    length: the number of tokens so far, with the given ones.
    room: how many more it may draw.
    last: the last token, which the next decoding step reads.
    position: its rotary position, which images can make lower than its index.
    text: the tokens so far, a character for each, in which repeats are quick to find.
    kin: the `text` of the rows of its group, by their numbers.
    finish: why the turn ended, or None.
    cache: what the model remembers of the row, or None before it runs and after an eviction.
  """

  finish: Finish | None = None
  cache: RowCache | None = None

  def __init__(
    self, call: Call, model: Model, group: Hashable = None, kin: dict[int, str] | None = None
  ) -> None:
    self.call, self.group, self.kin = call, group, {} if kin is None else kin
    self.text = _as_text(call.tokens.tolist())
    self.experts: list[np.ndarray] = []  # Of each sampled token, if the engine records them.
    self._positions, self._tokenizer = (
      positions_of(call.tokens, call.images, model),
      model.tokenizer,
    )
    self._tokens: list[int] = []
    self._logprobs: list[float] = []
    self._entropy: list[float] = []
    self.alternatives: list[tuple[list[int], list[float]]] = []
    self.length, self.room, self.last = len(call.tokens), call.room, int(call.tokens[-1])
    self.position = int(self._positions[-1].flat[0])
    # The last given token is not among them, since the first decoding step reads it.
    self.segments = [call.tokens[:-1][: call.shared], call.tokens[:-1][call.shared :]]

  def counters(self, offset: int) -> tuple[int, int, int]:
    """Returns what the random number depends on, for the token `offset` places after the next."""
    group, row, place = self.call.counters
    return group, row, place + len(self._tokens) + offset

  def sequence(self) -> np.ndarray:
    """Returns all the token ids so far."""
    return np.concatenate([self.call.tokens, np.array(self._tokens, np.int64)])

  def positions(self) -> np.ndarray:
    """Returns the rotary positions of `sequence`, [T] or [T, A]."""
    steps = np.arange(1, len(self._tokens) + 1, dtype=self._positions.dtype)
    return np.concatenate([self._positions, np.add.outer(steps, self._positions[-1])])

  def script(self, count: int) -> Tokens:
    """Returns up to `count` next tokens that the task forces, with -1 where the policy chooses."""
    return self.call.script[len(self._tokens) : len(self._tokens) + count]

  def take(self, tokens: list[int], logprobs: list[float], entropy: list[float]) -> int:
    """Appends a chunk's tokens up to any stop string, and returns how many that is."""
    searched, config, tokenizer = len(self._tokens), self.call.config, self._tokenizer
    assert self.cache
    self.cache.state_length += (count := len(tokens))
    self.finish = "length" if count == self.room else None
    if not config.ignore_stop_tokens and tokens[-1] in tokenizer.stop_ids:
      self.finish = "stop_token"
    if config.stop and (
      end := _stop_string_end(self._tokens + tokens, searched, config.stop, tokenizer)
    ):
      count, self.finish = end - searched, "stop_string"
    self._append(tokens[:count], logprobs[:count], entropy[:count])
    self.cache.length = self.length - 1
    return count

  def go_on_from(self, turn: Rollout) -> None:
    """Continues a turn that was paused. The row reads it again, as it would after an eviction."""
    self._append(turn.tokens.tolist(), turn.logprobs.tolist(), turn.entropy.tolist())

  def _append(self, tokens: list[int], logprobs: list[float], entropy: list[float]) -> None:
    count = len(tokens)
    self._tokens += tokens
    self._logprobs += logprobs
    self._entropy += entropy
    self.length, self.room, self.last = self.length + count, self.room - count, tokens[-1]
    self.position += count
    self.text = self.kin[self.call.counters[1]] = self.text + _as_text(tokens)

  def drawn(self) -> Drawn:
    """Returns the turn so far. Tokens that the script forced count as observations."""
    forced = self.call.script[: len(self._tokens)]
    is_own = np.ones(len(self._tokens), bool)
    is_own[: len(forced)] = np.asarray(forced) < 0
    source = np.where(is_own, np.int8(TokenSource.POLICY), np.int8(TokenSource.OBSERVATION))
    logprobs, entropy = (np.array(x, np.float32) * is_own for x in (self._logprobs, self._entropy))
    turn = Rollout(np.array(self._tokens, np.int64), source, logprobs, entropy, self.finish)
    if self.experts:  # A turn that was paused has them only for its later tokens.
      missing = [np.full_like(self.experts[0], -1)] * (len(self._tokens) - len(self.experts))
      turn = dataclasses.replace(turn, experts=np.array(missing + self.experts))
    return Drawn(turn, list(self.alternatives))

  def take_cache_of(self, earlier: "Row") -> bool:
    """Takes over what `earlier` has computed of the same tokens, and returns whether it could."""
    if not (cache := earlier.cache):
      return False
    kept = min(common_length(earlier.sequence(), self.call.tokens), cache.length, self.length - 1)
    if any(page.key and page.end > kept for page in cache.pages):  # Other rows may read that page.
      return False
    self.cache, earlier.cache, cache.length = cache, None, kept
    return True


def _as_text(tokens: list[int]) -> str:
  """Returns a character for each id. An image's negative ids are hashed past the others."""
  return "".join(
    [
      chr(token if token >= 0 else _IMAGE_CHARACTERS + token % _IMAGE_CHARACTERS)
      for token in tokens
    ]
  )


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
