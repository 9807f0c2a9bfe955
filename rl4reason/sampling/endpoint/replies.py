"""Writes sampled tokens in the form of OpenAI's replies, whole or a piece at a time."""

import dataclasses
import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl4reason.data.chats import ToolCall
from rl4reason.models.tokenizer import Tokenizer
from rl4reason.sampling.call_formats import MALFORMED
from rl4reason.sampling.decoding.rows import Drawn
from rl4reason.sampling.endpoint.bodies import Body, ChatBody
from rl4reason.sampling.endpoint.policy import Prompt

_LEAST_LOGPROB = -9999.0  # JSON has no infinity.
_CONTEXT_TOKENS = 4  # Some tokenizers drop the space before a text's first word.


@dataclasses.dataclass
class Choice:
  """One choice of a request. Its pieces add up to the same reply however the tokens arrive."""

  index: int
  prompt: Prompt
  body: Body
  tokenizer: Tokenizer
  echoed: Drawn | None = None  # The prompt's own log-probabilities, if they are wanted.
  tokens: int = 0  # How many have been sampled so far.
  _sent: int = 0  # Characters.
  _listed: int = 0  # Tokens whose log-probabilities have been sent.
  _offset: int = 0  # The characters of those tokens.
  _has_begun: bool = False

  def piece(self, drawn: Drawn) -> dict[str, Any] | None:
    """Returns what `drawn` adds to the earlier pieces, as an entry of `choices`, or None."""
    turn, body = drawn.turn, self.body
    text, calls = read_turn(turn.tokens, turn.finish, self.prompt, body, self.tokenizer)
    self.tokens, new = len(turn.tokens), text[self._sent :]
    if not (new or turn.finish):
      return None
    is_first, self._has_begun, self._sent = not self._has_begun, True, self._sent + len(new)
    finish = (
      "tool_calls" if calls else turn.finish and ("length" if turn.finish == "length" else "stop")
    )
    piece: dict[str, Any] = {"index": self.index, "finish_reason": finish, "logprobs": None}
    listed = self._entries(drawn, self._listed) if body.alternatives is not None else None
    self._listed = self.tokens
    if not isinstance(body, ChatBody):
      if is_first and getattr(body, "echo", False):
        new = (self.prompt.text or self.tokenizer.decode(self.prompt.tokens)) + new
      if listed is not None:
        echoed = self._entries(self.echoed, 0) if is_first and self.echoed else []
        piece["logprobs"] = self._as_columns(echoed + listed, starts_prompt=bool(echoed))
      return piece | {"text": new}
    message: dict[str, Any] = {"role": "assistant"} if is_first else {}
    message["content"] = new if new or not calls else None
    message |= {"tool_calls": self._described(calls)} if calls else {}
    piece["logprobs"] = None if listed is None else {"content": listed}
    return piece | {"delta" if body.stream else "message": message}

  def _entries(self, drawn: Drawn, start: int) -> list[dict[str, Any]]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
      text = self.tokenizer.decode([token])
      return {"token": text, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": list(text.encode())}

    turn, most = drawn.turn, self.body.alternatives
    listed = drawn.alternatives or [([], [])] * len(turn.tokens)
    rows = zip(turn.tokens.tolist(), turn.logprobs.tolist(), listed, strict=True)
    return [
      entry(token, logprob) | {"top_logprobs": list(map(entry, ids[:most], values))}
      for token, logprob, (ids, values) in itertools.islice(rows, start, None)
    ]

  def _as_columns(self, entries: list[dict[str, Any]], *, starts_prompt: bool) -> dict[str, Any]:
    offsets = list(itertools.accumulate((len(x["token"]) for x in entries), initial=self._offset))
    self._offset = offsets.pop()
    values: list[Any] = [x["logprob"] for x in entries]
    # Several ids may have one text, which then shows the likeliest of them.
    tops: list[Any] = [
      {y["token"]: y["logprob"] for y in [x, *x["top_logprobs"][::-1]]} for x in entries
    ]
    if starts_prompt:  # Nothing predicts the first token.
      values[0] = tops[0] = None
    tokens = [x["token"] for x in entries]
    return {
      "tokens": tokens,
      "token_logprobs": values,
      "top_logprobs": tops,
      "text_offset": offsets,
    }

  def _described(self, calls: Sequence[ToolCall]) -> list[dict[str, Any]]:
    # An agent may quote an id in a later prompt, so ids are not random.
    seed = hashlib.blake2b(self.prompt.tokens.tobytes(), digest_size=8).hexdigest()
    return [
      {"id": f"call_{seed}_{self.index}_{number}", "type": "function"}
      | {"function": {"name": call.name, "arguments": call.arguments_json}}
      | ({"index": number} if self.body.stream else {})
      for number, call in enumerate(calls)
    ]


def read_turn(
  tokens: np.ndarray, finish: str | None, prompt: Prompt, body: Body, tokenizer: Tokenizer
) -> tuple[str, list[ToolCall]]:
  """Returns a turn's text without what ended it, and its tool calls.

  Before it has finished, the text leaves out any end that may yet turn out to be part of a stop
  string, a tool call or a character. A call that cannot be read stays text.
  """
  before = prompt.tokens[:0] if prompt.chat else prompt.tokens[-_CONTEXT_TOKENS:]
  own = tokens[:-1] if finish == "stop_token" else tokens
  whole, start = tokenizer.decode(np.concatenate([before, own])), tokenizer.decode(before)
  text = prompt.forced + (whole[len(start) :] if whole.startswith(start) else tokenizer.decode(own))
  text = text.removeprefix(prompt.chat.gap) if prompt.chat else text
  text = text[: min((text.index(x) for x in body.stop if x in text), default=len(text))]
  chat = (
    prompt.chat
    if getattr(body, "tools", None) and getattr(body, "tool_choice", "") != "none"
    else None
  )
  # Without a marker, a call is the whole turn.
  said = text if not chat else text.partition(chat.marker)[0] if chat.marker else ""
  if not finish:
    ends = [*body.stop, *([chat.marker] if chat and chat.marker else [])]
    said = said.rstrip("\ufffd")
    said = said[: len(said) - max((_overlap(said, end) for end in ends), default=0)]
    return said.rstrip() if chat else said, []
  calls = chat.calls_in(text) if chat else []
  if not calls or MALFORMED in calls:
    return text, []
  return said.rstrip(), calls[: None if getattr(body, "parallel_tool_calls", True) else 1]


def _overlap(text: str, end: str) -> int:
  """Returns the length of the longest start of `end` with which `text` ends."""
  return next((n for n in range(min(len(end), len(text)), 0, -1) if text.endswith(end[:n])), 0)
