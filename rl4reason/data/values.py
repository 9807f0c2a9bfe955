"""A field's value as text, an answer or a level, however it was typed."""

import math
import re
from collections.abc import Sequence
from typing import Any

from rl4reason.data.boxes import last_boxed
from rl4reason.runtime.errors import UserError

MARKER, BOX = "####", "\\boxed"
# How R3's rationales end, and MetaMathQA's.
_ENDING, _LONGEST_ENDING = re.compile(r"\s### ?([^#\n]+)\Z|The answer is: ([^\n]+)\Z"), 200
_WHOLE_FLOAT = re.compile(r"(-?\d+)\.0+")
_THOUSANDS = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")
_LEVEL = re.compile(r"(?:level\s*)?(-?\d{1,15}(?:\.\d+)?(?:e[-+]?\d\d?)?)", re.IGNORECASE)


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
  text = value.strip()
  return text.replace("\r\n", "\n") if "\r" in text else text


def read_answers(value: Any) -> tuple[str, ...]:
  """Returns a field's final answer, or each of its alternatives, without any working."""
  if not isinstance(value, list):
    return (final_answer(value),)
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
    text = text.rpartition(MARKER)[2].strip()
    return text.replace(",", "") if _THOUSANDS.fullmatch(text) else text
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
