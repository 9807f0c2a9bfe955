"""Expert traces as token ids, and how much of them a run has used."""

import bisect
import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rl4reason.data.example import Example, Turn
from rl4reason.rewards.disclosure import safe_length, working_length
from rl4reason.rollouts.groups import Rollout, Tokens, TokenSource
from rl4reason.runtime.errors import UserError
from rl4reason.sampling.environments import Episode
from rl4reason.sampling.prompts import Prompter

_REMEMBERED = 8192  # A small model takes no longer to learn from a trace than we take to read it.
_WORDING_TOKENS = 32  # Room for the words that introduce a hint in the question.


class TokenizedTrace(NamedTuple):
  """An expert's turns, with the replies between them."""

  rollout: Rollout  # Ends in the stop token.
  text: str  # A line break stands for each reply.
  ends: np.ndarray  # Where in the text each token but the last ends.
  turn_starts: list[int]


def tokenize_trace(example: Example, prompter: Prompter) -> TokenizedTrace | None:
  if not (last := prompter.answering(example, example.solution)):
    return None
  tokenizer, rollout, text, ends, starts = prompter.tokenizer, Rollout.given(), "", [], [0]
  earlier = [(prompter.answering(example, x.text), x.reply) for x in _answered(example, prompter)]
  for own, reply in [*earlier, (last, ())]:
    tokens, places = tokenizer.encode_with_ends(own)
    rollout = rollout.then(Rollout.given(np.append(tokens, tokenizer.end_id)))
    ends += (len(text) + places).tolist()
    text += own + "\n" * bool(reply)
    if reply:
      rollout = prompter.answered(rollout, reply)
      ends += [len(text)] * (len(rollout.tokens) - len(ends))
      starts.append(rollout.turn_start)
  return TokenizedTrace(rollout, text, np.array(ends, int), starts)


def _answered(example: Example, prompter: Prompter) -> Iterator[Turn]:
  if all(turn.reply for turn in example.earlier_turns):
    yield from example.earlier_turns
    return
  if not prompter.environment:
    raise UserError(f"The trace of {example} has turns without replies. Set an environment.")
  episode = Episode(prompter.environment, example)
  for number, turn in enumerate(example.earlier_turns, 1):
    if not (reply := episode.step(turn.text)):
      raise UserError(f"The environment ends the trace of {example} early, at turn {number}.")
    yield Turn(turn.text, turn.reply or reply)


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
  """An example's worked solution, tokenised once. Every hint is a slice of `tokens`."""

  tokens: np.ndarray  # Ends in the stop token.
  limit: int  # The longest hint that keeps the final answer back and leaves room to respond.
  _tokenized: TokenizedTrace
  _working: int

  def hint(self, length: int) -> np.ndarray:
    """The first `length` tokens, or `limit` if that is fewer. No hint ends inside a reply."""
    return self.tokens[: _outside_replies(self._tokenized, min(length, self.limit))]

  def cuts(self, step: str) -> list[int]:
    """The length of the hint that ends with each match of `step` before the answer's marker."""
    ends = [match.end() for match in re.finditer(step, self._tokenized.text[: self._working])]
    return [len(self.hint(n)) for n in np.searchsorted(self._tokenized.ends, ends, "right")]

  def row(self, prefix: Tokens) -> Rollout:
    """The row that starts from `prefix`. If that is a hint, it knows its turns and images."""
    whole, starts = self._tokenized.rollout, self._tokenized.turn_starts
    if not np.array_equal(prefix, self.tokens[: len(prefix)]):
      return Rollout.given(prefix)
    turns = bisect.bisect_right(starts, len(prefix)) - 1
    return dataclasses.replace(
      whole.cut(len(prefix)), finish=None, turns=whole.turns[:turns], turn_start=starts[turns]
    )


def _outside_replies(trace: TokenizedTrace, length: int) -> int:
  """A turn's stop token goes with the reply that follows it."""
  while TokenSource.OBSERVATION in trace.rollout.source[length:][:1]:
    length -= 1
  return length


class Traces:
  """The traces of a training set, by the example's index."""

  def __init__(
    self, examples: Sequence[Example], prompter: Prompter, room: int, marker: str | None
  ) -> None:
    """`room` is what the context leaves for a prompt and its hint."""
    self._examples, self._prompter, self._room, self._marker = examples, prompter, room, marker
    self.used: dict[str, int] = {}  # The most tokens shown of each; JSON keys are text.
    self._tokenized = functools.lru_cache(_REMEMBERED)(
      lambda i: tokenize_trace(examples[i], prompter)
    )
    self.get = functools.lru_cache(_REMEMBERED)(self._read)

  def note_use(self, index: int, tokens: int) -> None:
    if tokens > self.used.get(str(index), 0):
      self.used[str(index)] = tokens

  def usage(self) -> dict[str, float]:
    """The share of the traces, and of all their tokens, that the model has been shown so far."""
    count, tokens = self._totals
    return {
      "traces_used": len(self.used) / max(count, 1),
      "trace_tokens_used": sum(self.used.values()) / max(tokens, 1),
    }

  def _read(self, index: int) -> Trace | None:
    example, trace = self._examples[index], self._tokenized(index)
    if not trace:
      return None
    safe = np.searchsorted(trace.ends, safe_length(trace.text, example, self._marker), "right")
    room = self._room - len(self._prompter.encode(example)) - _WORDING_TOKENS
    limit = _outside_replies(trace, max(0, min(int(safe), room)))
    return Trace(trace.rollout.tokens, limit, trace, working_length(trace.text, self._marker))

  @functools.cached_property
  def _totals(self) -> tuple[int, int]:
    traces = map(self._tokenized, range(len(self._examples)))
    lengths = [len(x.rollout.tokens) for x in traces if x]
    return len(lengths), sum(lengths)
