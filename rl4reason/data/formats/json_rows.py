"""Reads JSON Lines and JSON one row at a time, so that a file of any size fits in memory.

The `json` module parses each row. ijson would refuse the NaN that Python writes, and it has no
limit on depth, although its memory grows with the square of the depth.

JSON reads the start of a command as an escape if it is b, f, n, r or t: "\\frac" becomes a form
feed and "rac". Any other command makes the JSON invalid, and is refused by the reader. A line
break is never taken for a command, since "\\ne" and "\\nu" are also how lines start.
"""

import json
import logging
import re
from collections.abc import Iterator
from typing import Any

from rl4reason.data.chats import is_chat, is_message
from rl4reason.data.formats import HeaderScore, Row
from rl4reason.data.formats.text import MAX_ROW_CHARACTERS
from rl4reason.runtime.errors import UserError

# The commands, by their first letter, whose other letters are no word that could follow the
# character that JSON makes of it.
_COMMANDS = {
  "b": r"oxed|egin\{|eta\b|inom|ar\{|mod|igg?[(\[|]|oldsymbol",
  "f": r"rac(?![a-z]{2})|orall|box\{",
  "r": r"ight(?:arrow|[)\]|])",
  "t": r"(?:imes|heta|riangle|herefore)(?![a-z])|(?:ext(?:bf|it|rm)?|frac|binom|ilde)\{",
}
_LETTERS = {"\b": "b", "\f": "f", "\r": "r", "\t": "t"}
_LOST = re.compile("|".join(f"{x}(?:{_COMMANDS[letter]})" for x, letter in _LETTERS.items()))
# Finds the same in a row's JSON text. It is far quicker for starting with the backslash itself.
SUSPECT = re.compile(
  r"\\(?<!\\\\)(?:" + "|".join(f"{letter}(?:{x})" for letter, x in _COMMANDS.items()) + ")"
)

MAX_DEPTH = 100
_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # Joined files have a byte-order mark between rows.
_READ_AHEAD = 2**16
_MESSAGE_KEYS = {"role", "content", "from", "value", "ground_truth", "weight", "tool_calls", "name"}

_log = logging.getLogger(__name__)


def restore_latex(value: Any, origin: str) -> Any:
  """Returns decoded JSON with the backslashes of LaTeX put back, and logs what it has changed."""
  commands: dict[str, None] = {}

  def as_command(lost: re.Match[str]) -> str:
    commands[command := f"\\{_LETTERS[lost[0][0]]}{lost[0][1:]}"] = None
    return command

  def restored(x: Any) -> Any:
    if isinstance(x, dict):
      return {key: restored(item) for key, item in x.items()}
    if isinstance(x, list):
      return list(map(restored, x))
    return _LOST.sub(as_command, x) if isinstance(x, str) else x

  value = restored(value)
  if commands:
    _log.warning(
      "%s: restored %s, which had a single backslash. Write each backslash twice in JSON, since "
      "commands such as \\neq and \\nu cannot be told from a line break.",
      *(origin, ", ".join(commands)),
    )
  return value


def read_json_rows(pieces: Iterator[str], name: str, score: HeaderScore) -> Iterator[Row]:
  """Objects that follow each other or fill an array, or one object that wraps a list of them."""
  stream = _Stream(pieces, name)
  first = True
  while opening := stream.peek():
    if opening == "[":
      yield from _items(stream, name)
    else:
      origin = f"{name}, line {stream.line}"
      row = _checked(origin, stream.value())
      if first and not stream.peek() and (wrapped := _unwrapped(row[1], score)):
        yield from ((f"{name}, item {n}", item) for n, item in enumerate(wrapped, 1))
      else:
        yield row
    first = False


def _items(stream: "_Stream", name: str) -> Iterator[Row]:
  """Yields an array's items. An array of messages is one row, as a line of JSON Lines may be."""
  stream.skip()
  number, start, chat = 0, stream.line, list[Any]()
  while stream.peek() != "]":
    number += 1
    origin, item = f"{name}, line {stream.line} (item {number})", stream.value()
    if len(chat) == number - 1 and is_message(item) and item.keys() <= _MESSAGE_KEYS:
      chat.append(item)
    else:
      yield _checked(origin, item)
    if stream.peek() == ",":
      stream.skip()
    elif stream.peek() != "]":
      raise UserError(f"{name}, line {stream.line}: item {number} is followed by no , or ].")
  stream.skip()
  if chat:
    yield _checked(f"{name}, line {start}", chat)


def _checked(origin: str, value: Any) -> Row:
  if value and is_chat(value):
    return origin, {"conversations": value}
  if not isinstance(value, dict):
    raise UserError(f"{origin} is not a JSON object. Each row must be one.")
  return origin, value


def _unwrapped(document: dict[str, Any], score: HeaderScore) -> list[dict[str, Any]] | None:
  """Returns the rows that an object wraps, or None if it is itself a row.

  They may be a list under one key, the values of an object of ids, or equally long columns.
  """
  values = list(document.values())
  if (
    values
    and not score(list(document))
    and all(isinstance(x, dict) and score(list(x)) for x in values)
  ):
    return [{"id": key} | row for key, row in document.items()]
  lists = [x for x in values if isinstance(x, list) and x and all(isinstance(r, dict) for r in x)]
  if len(lists) == 1 and not score(list(document)):
    return lists[0]
  if (
    len(values) > 1
    and not any(x and is_chat(x) for x in values)
    and all(isinstance(x, list) and len(x) == len(values[0]) for x in values)
  ):
    return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
  return None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
  row = dict(pairs)
  if len(row) < len(pairs) and (keys := [k for k, x in pairs if x is not row[k] and x != row[k]]):
    raise ValueError(f"the key '{keys[0]}' occurs twice, with different values")
  return row


def _too_deep(value: Any) -> bool:
  level = [value]
  for _ in range(MAX_DEPTH + 1):
    containers = (x for x in level if isinstance(x, dict | list))
    level = [item for x in containers for item in (x.values() if isinstance(x, dict) else x)]
  return bool(level)


class _Stream:
  """A cursor in JSON text that holds only the current value in memory."""

  def __init__(self, pieces: Iterator[str], name: str) -> None:
    self._pieces, self._name = pieces, name
    self._text, self._at = "", 0
    self._decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    self.line = 1

  def peek(self) -> str:
    """Skips spaces and returns the next character without consuming it, or "" at the end."""
    while not (found := _NOT_SPACE.search(self._text, self._at)):
      self._advance(len(self._text))
      if not self._read_more():
        return ""
    self._advance(found.start())
    return found[0]

  def skip(self) -> None:
    self._at += 1

  def value(self) -> Any:
    where = f"{self._name}, line {self.line}"
    while True:
      try:
        value, end = self._decoder.raw_decode(self._text, self._at)
        break
      except json.JSONDecodeError as error:
        # Only a fault on the last line read can be mended by reading on.
        if self._text.find("\n", error.pos) >= 0 or not self._read_more():
          lines = self._text.count("\n", self._at, error.pos)
          near = self._text[error.pos : error.pos + 12]
          place = f", noticed on line {self.line + lines}" if lines else ""
          hint = " In JSON, write each backslash of LaTeX twice." * ("escape" in error.msg)
          message = f"{where} is not valid JSON ({error.msg} at {near!r}{place}).{hint}"
          raise UserError(message) from None
      except ValueError as error:
        raise UserError(f"{where}: {error}.") from None
      except RecursionError:
        raise UserError(f"{where} is nested more than {MAX_DEPTH} deep.") from None
    openings = self._text.count("[", self._at, end) + self._text.count("{", self._at, end)
    if openings > MAX_DEPTH and _too_deep(value):
      raise UserError(f"{where} is nested more than {MAX_DEPTH} deep.")
    # Our own stored rows are written properly, and a model's output stays exactly as it was.
    is_ours = isinstance(value, dict) and "format_version" in value
    if not is_ours and SUSPECT.search(self._text, self._at, end):
      value = restore_latex(value, where)
    self._advance(end)
    return value

  def _advance(self, to: int) -> None:
    self.line += self._text.count("\n", self._at, to)
    self._at = to

  def _read_more(self) -> bool:
    """Doubles the buffered text or more, so that a long value is parsed only a few times."""
    parts = [self._text[self._at :]]
    if len(parts[0]) >= MAX_ROW_CHARACTERS:
      raise UserError(
        f"{self._name}, line {self.line} starts a value of over {MAX_ROW_CHARACTERS:,} characters."
      )
    wanted = min(max(_READ_AHEAD, len(parts[0])), MAX_ROW_CHARACTERS - len(parts[0]))
    for piece in self._pieces:
      parts.append(piece)
      if (wanted := wanted - len(piece)) <= 0:
        break
    if len(parts) > 1:
      self._text, self._at = "".join(parts), 0
    return len(parts) > 1
