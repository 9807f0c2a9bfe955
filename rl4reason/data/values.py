"""A field's value as text, an answer or a level, however it was typed."""

import ast
import contextlib
import json
import math
import re
from collections.abc import Sequence
from typing import Any

from rl4reason.runtime.errors import UserError

_OPENING = re.compile(r"\\(?:boxed|fbox)\s*+(?:\{|(-?[0-9]++(?:\.[0-9]++)?))")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)

MARKER, BOX = "####", "\\boxed"
# How R3's rationales end, and MetaMathQA's.
_ENDING, _LONGEST_ENDING = re.compile(r"\s### ?([^#\n]+)\Z|The answer is: ([^\n]+)\Z"), 200
_INDENT = re.compile(r"(?<![ \t])(?:\t|[ \t]{2})[ \t]*+\Z")
_WHOLE_FLOAT = re.compile(r"(-?\d+)\.0+")
_THOUSANDS = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")
_LEVEL = re.compile(r"(?:level\s*)?(-?\d{1,15}(?:\.\d+)?(?:e[-+]?\d\d?)?)", re.IGNORECASE)


def last_boxed(text: str) -> str | None:
  """Returns the contents of the last box, or None if it is missing, empty or never closed."""
  boxes = list(_OPENING.finditer(text))
  if not boxes:
    return None
  if bare_number := boxes[-1][1]:
    return bare_number
  depth, start = 1, boxes[-1].end()
  for brace in _BRACE.finditer(text, start):
    depth += (brace[0] == "{") - (brace[0] == "}")
    if depth == 0:
      return text[start : brace.start()].strip() or None
  return None


def as_text(value: Any) -> str:
  """Returns a scalar as it would be typed: 27.0 is "27", and a missing value is empty."""
  if value is None:
    return ""
  if isinstance(value, float):
    return "" if math.isnan(value) else repr(value).removesuffix(".0")
  if not isinstance(value, str):
    if isinstance(value, dict | list):
      raise UserError(f"{value!r:.60} is neither text nor a number")
    value = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
  return value.strip()


def as_passage(value: Any) -> str:
  """Returns a question or a solution as `as_text` does, but with its first line's indent."""
  return unpadded(value) if isinstance(value, str) else as_text(value)


def unpadded(text: str) -> str:
  """Removes the spaces and blank lines around a text. A tab, or two spaces, are an indent."""
  if not text[:1].isspace():
    return text.rstrip()
  bare = text.strip()
  indent = _INDENT.search(text, 0, len(text) - len(text.lstrip()))
  return indent[0] + bare if indent and bare else bare


def written_data(value: Any) -> Any:
  """Returns the list or dict that a text spells out as JSON or Python, or else `value` as it is."""
  if isinstance(value, str) and value.startswith(("[", "{")):
    for parse in (json.loads, ast.literal_eval):
      with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return parse(value)
  return value


def read_answers(value: Any) -> tuple[str, ...]:
  """Returns a field's final answer, or each of its alternatives, without any working."""
  if not isinstance(value, list):
    return (final_answer(value),)
  if len(value) > 1 and all(isinstance(x, bool) for x in value):  # As alternatives, all would do.
    return (f"({', '.join(map(str, value))})",)
  return tuple(dict.fromkeys(filter(None, map(final_answer, value)))) or ("",)


def read_level(value: Any) -> int | float | str | None:
  """Reads a difficulty level, so that "Level 3", "3" and 3.0 all give 3."""
  if not (text := as_text(value)):
    return None
  if number := _LEVEL.fullmatch(text):
    return int(level) if (level := float(number[1])).is_integer() else level
  return text


def final_answer(value: Any) -> str:
  """Returns what follows GSM8K's marker or stands in the last box, or else the whole text."""
  text = as_text(value)
  if BOX in text:
    return last_boxed(text) or ""
  if MARKER in text:
    working, _, last = map(str.strip, text.rpartition(MARKER))
    if working.strip("#") or any(map(str.isdigit, last)):  # Otherwise it is a Markdown heading.
      return last.replace(",", "") if _THOUSANDS.fullmatch(last) else last
  return whole[1] if (whole := _WHOLE_FLOAT.fullmatch(text)) else text


def stated_answer(solution: str) -> str | None:
  """Returns the final answer that a worked solution marks as such, or None if it marks none."""
  if BOX in solution or MARKER in solution:
    return final_answer(solution) or None
  if ending := _ENDING.search(solution[-_LONGEST_ENDING:]):
    return (ending[1] or ending[2]).strip()
  if solution.endswith("</answer>") and "<answer>" in solution:
    return solution.rpartition("<answer>")[2].removesuffix("</answer>").strip()
  return None


def shared_value(role: str, values: Sequence[tuple[str, Any]]) -> Any:
  """Returns the value that several named fields share, or None if there are none."""
  for name, value in values[1:]:
    if value != values[0][1]:
      raise UserError(
        f"'{values[0][0]}' and '{name}' could each be the {role}, and they differ. "
        f"Choose one with {role}_field, or rename the other"
      )
  return values[0][1] if values else None
