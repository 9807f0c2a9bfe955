"""Expert traces as token ids, and how much of them a run has used."""

import dataclasses
import functools
import re
from collections.abc import Sequence

import numpy as np

from rl4reason.data.example import Example
from rl4reason.rewards.disclosure import safe_length, working_length
from rl4reason.sampling.prompts import Prompter

_REMEMBERED = 8192  # A small model takes no longer to learn from a trace than we take to read it.
_WORDING_TOKENS = 32  # Room for the words that introduce a hint in the question.


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
  """An example's worked solution, tokenised once. Every hint is a slice of `tokens`."""

  tokens: np.ndarray  # Ends in the stop token.
  limit: int  # The longest hint that keeps the final answer back and leaves room to respond.
  _text: str
  _ends: np.ndarray  # Where in the text each token ends.
  _working: int

  def hint(self, length: int) -> np.ndarray:
    """The first `length` tokens, or `limit` if that is fewer."""
    return self.tokens[: min(length, self.limit)]

  def cuts(self, step: str) -> list[int]:
    """The length of the hint that ends with each match of `step` before the answer's marker."""
    ends = [match.end() for match in re.finditer(step, self._text[: self._working])]
    return np.minimum(np.searchsorted(self._ends, ends, "right"), self.limit).tolist()


class Traces:
  """The traces of a training set, by the example's index."""

  def __init__(
    self, examples: Sequence[Example], prompter: Prompter, room: int, marker: str | None
  ) -> None:
    """`room` is what the context leaves for a prompt and its hint."""
    self._examples, self._prompter, self._room, self._marker = examples, prompter, room, marker
    self.used: dict[str, int] = {}  # The most tokens shown of each; JSON keys are text.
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
    example, tokenizer = self._examples[index], self._prompter.tokenizer
    if not (text := self._prompter.answering(example.question, example.solution)):
      return None
    tokens, ends = tokenizer.encode_with_ends(text)
    safe = np.searchsorted(ends, safe_length(text, example, self._marker), "right")
    room = self._room - len(self._prompter.encode(example.question)) - _WORDING_TOKENS
    whole, limit = np.append(tokens, tokenizer.end_id), max(0, min(int(safe), room))
    return Trace(whole, limit, text, ends, working_length(text, self._marker))

  @functools.cached_property
  def _totals(self) -> tuple[int, int]:
    texts = [self._prompter.answering(x.question, x.solution) for x in self._examples]
    lengths = [len(self._prompter.tokenizer.encode(text)) + 1 for text in texts if text]
    return len(lengths), sum(lengths)
