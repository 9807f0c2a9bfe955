"""Tokenises expert traces, cuts hints from them, and tracks how much of them a run has used."""

import bisect
import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rl4reason.data.example import Example, Turn
from rl4reason.data.values import BOX, MARKER
from rl4reason.rewards.numbers import as_number, places_of
from rl4reason.rollouts.config import SamplingConfig
from rl4reason.rollouts.groups import Rollout, Tokens, TokenSource
from rl4reason.runtime import threads
from rl4reason.runtime.errors import UserError
from rl4reason.sampling.environments import Episode
from rl4reason.sampling.prompts import Prompter

_AS_RESULT = re.compile(r"(?:[=:\u2248]|>>|\b(?:is|are|be|option|choice))[\s$*\\({\[\"']*$", re.I)
_BREAK = re.compile(r"\n|[.!?] ")
_LEAD_IN = 40  # How far before a mention `_AS_RESULT` looks.

# Traces are kept in an LRU cache, since tokenising one takes as long as a small model trains on it.
_CACHE_SIZE = 8192
_WORDING_TOKENS = 32  # Reserved in the context for the text that introduces a hint in the question.


def working_length(text: str, marker: str | None = None) -> int:
  """Returns the number of characters before the first box or the last answer marker, or all."""
  # An earlier "####" may be a Markdown heading.
  places = [text.find(BOX), *(text.rfind(x) for x in (MARKER, "<answer>", marker) if x)]
  return min((place for place in places if place >= 0), default=len(text))


def safe_length(text: str, example: Example, marker: str | None = None) -> int:
  """Returns how many characters of a solution can be shown without giving its answer away.

  That ends at the marker, or at the first mention of the answer. If the question holds the same
  value, only a mention as a result (after "=" or "is") or in the last sentence counts. A text with
  neither marker nor mention keeps back its last sentence, or its last word if it has one.
  """
  end = working_length(text, marker)
  working = text[:end].rstrip()
  last, places = max((x.end() for x in _BREAK.finditer(working)), default=0), []
  option = (example.options or {}).get(example.answer)
  # Of "a and b", a hint must pass the first to get anywhere, and keeps back the second.
  own = example.answer.rpartition(" and ")[2]
  for answer in filter(None, {example.answer, own, *example.alternatives, option}):
    given = bool(_mentions(example.question, answer))
    places += [
      place
      for place in _mentions(working, answer)
      if not given or place >= last or _is_result(working, place)
    ]
  if places or end < len(text):
    return min(places, default=end)
  return last or working.rfind(" ") + 1


def _mentions(text: str, answer: str) -> list[int]:
  if (value := as_number(answer)) is not None:
    # An exponent or a subscript is no mention.
    return [i for i in places_of(text, value) if not text[:i].endswith(("^", "^{", "_", "_{"))]
  spaced = r"\s*".join(map(re.escape, "".join(answer.split())))
  flags = re.IGNORECASE if len(answer) > 1 else re.NOFLAG
  return [match.start() for match in re.finditer(rf"(?<!\w){spaced}(?!\w)", text, flags)]


def _is_result(text: str, place: int) -> bool:
  return bool(_AS_RESULT.search(text, max(0, place - _LEAD_IN), place))


class TokenizedTrace(NamedTuple):
  """An expert's turns as tokens and as text, with the environment's replies between them."""

  rollout: Rollout  # The whole trace, which ends in the stop token.
  text: str  # The expert's text, with a line break in place of each reply.
  ends: np.ndarray  # [T - 1], the offset in `text` at which each token but the last ends
  turn_starts: list[int]  # The index of the first token of each of the expert's turns.


def tokenize_trace(example: Example, prompter: Prompter) -> TokenizedTrace | None:
  """Tokenises an example's earlier turns and solution. Returns None if it has no solution."""
  prompter = prompter.for_example(example)
  if not (last := prompter.answering(example, example.solution)):
    return None
  tokenizer, rollout, text, ends, starts = prompter.tokenizer, Rollout.given(), "", [], [0]
  earlier = [
    (prompter.answering(example, prompter.written(x)), x)
    for x in _turns_with_replies(example, prompter)
  ]
  for turn_text, turn in [*earlier, (last, Turn(last))]:
    tokens, offsets = tokenizer.encode_with_ends(turn_text)
    rollout = rollout.then(Rollout.given(np.append(tokens, tokenizer.end_id)))
    ends += (len(text) + offsets).tolist()
    text += turn_text + "\n" * bool(turn.reply)
    if turn.reply:
      rollout = prompter.answered(rollout, turn)
      ends += [len(text)] * (len(rollout.tokens) - len(ends))
      starts.append(rollout.turn_start)
  return TokenizedTrace(rollout, text, np.array(ends, int), starts)


def _turns_with_replies(example: Example, prompter: Prompter) -> Sequence[Turn]:
  """Returns the example's earlier turns, replayed in the environment if any lacks a reply."""
  if all(turn.reply for turn in example.earlier_turns):
    return example.earlier_turns
  if not prompter.environment:
    raise UserError(f"The trace of {example} has turns without replies. Set an environment.")

  async def replay() -> list[Turn]:
    turns = []
    async with Episode(prompter.environment, example, SamplingConfig().call_seconds) as episode:
      for number, turn in enumerate(example.earlier_turns, 1):
        if not (reply := await episode.step(turn.text)):
          raise UserError(f"The environment ends the trace of {example} early, at turn {number}.")
        turns.append(Turn(turn.text, turn.reply or reply))
    return turns

  return threads.wait_for(replay())


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
  """An example's worked solution, tokenised once. Every hint is a slice of `tokens`."""

  tokens: np.ndarray  # [T], ending in the stop token
  limit: int  # The most tokens in a hint that hides the final answer and leaves room to respond.
  _tokenized: TokenizedTrace
  _working_length: int  # How many characters of the text come before the answer's marker.

  def hint(self, length: int) -> np.ndarray:
    """Returns the first `length` tokens, up to `limit`, cut back to end outside any reply."""
    return self.tokens[: _outside_replies(self._tokenized, min(length, self.limit))]

  def cuts(self, step: str) -> list[int]:
    """Returns the lengths, in tokens, of the hints that end at each match of the regex `step`.

    Only the text before the answer's marker is searched.
    """
    ends = [
      match.end() for match in re.finditer(step, self._tokenized.text[: self._working_length])
    ]
    return [len(self.hint(n)) for n in np.searchsorted(self._tokenized.ends, ends, "right")]

  def steps(self, step: str) -> list[int]:
    """Returns the lengths, in tokens, of the hints that end after each step of the trace.

    A step is a match of the regex `step`. A trace that has only one is divided into words instead.
    """
    return cuts if len(cuts := self.cuts(step)) > 1 else self.cuts(r"\S+")

  def row(self, prefix: Tokens) -> Rollout:
    """Returns an unfinished rollout that starts with `prefix`.

    If `prefix` is the start of this trace, the rollout also has the turns and images within it.
    """
    whole, starts = self._tokenized.rollout, self._tokenized.turn_starts
    if not np.array_equal(prefix, self.tokens[: len(prefix)]):
      return Rollout.given(prefix)
    turns = bisect.bisect_right(starts, len(prefix)) - 1
    return dataclasses.replace(
      whole.cut(len(prefix)), finish=None, turns=whole.turns[:turns], turn_start=starts[turns]
    )


def _outside_replies(trace: TokenizedTrace, length: int) -> int:
  """Shortens a hint's `length` until the next token is not part of the environment's reply.

  A hint thus includes a turn's stop token only together with the whole reply that follows it.
  """
  while TokenSource.OBSERVATION in trace.rollout.source[length:][:1]:
    length -= 1
  return length


class Traces:
  """The traces of a training set. `get(index)` returns an example's `Trace`, or None."""

  def __init__(
    self, examples: Sequence[Example], prompter: Prompter, room: int, marker: str | None
  ) -> None:
    """Sets up the caches. A trace is tokenised when it is first needed.

    Args:
      examples: the training set.
      prompter: formats and tokenises prompts and turns.
      room: how many tokens of the context a prompt and its hint may take together.
      marker: text that introduces the final answer, besides the usual markers.
    """
    self._examples, self._prompter, self._room, self._marker = examples, prompter, room, marker
    # The most tokens shown of each trace, by example index. The keys are strings, as in JSON.
    self.used: dict[str, int] = {}
    self._tokenized = functools.lru_cache(_CACHE_SIZE)(
      lambda i: tokenize_trace(examples[i], prompter)
    )
    self.get = functools.lru_cache(_CACHE_SIZE)(self._read)

  def note_use(self, index: int, tokens: int) -> None:
    """Records that the model was shown `tokens` tokens of the trace of example `index`."""
    if tokens > self.used.get(str(index), 0):
      self.used[str(index)] = tokens

  def usage(self) -> dict[str, float]:
    """Returns the fractions of the traces, and of their tokens, that the model has been shown."""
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
    """The number of examples that have a trace, and the total number of tokens in those traces."""
    traces = map(self._tokenized, range(len(self._examples)))
    lengths = [len(x.rollout.tokens) for x in traces if x]
    return len(lengths), sum(lengths)
