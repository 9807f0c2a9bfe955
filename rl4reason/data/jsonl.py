"""Reads examples from JSON Lines files."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rl4reason.data.example import Example
from rl4reason.runtime.errors import UserError, abridge

MAX_LINE_CHARACTERS = 2**24
_GSM8K_MARKER = "####"


def read_jsonl(path: Path) -> list[Example]:
  """Rows with `question` (or `problem`), `answer` and optionally `solution`, in any letter case.

  An answer in GSM8K's form, working and then `#### 18`, gives both the solution and the answer.
  """
  examples = []
  for number, line in _lines(path):
    origin = f"{path}, line {number}"
    try:
      row = json.loads(line)
    except ValueError as error:
      cause = getattr(error, "msg", error)
      raise UserError(
        f"{origin} is not JSON ({cause}). Put one JSON object on each line."
      ) from None
    except RecursionError:
      raise UserError(f"{origin} is nested too deeply to read.") from None
    examples.append(_example(row, origin))
  if not examples:
    raise UserError(f"{path} holds no examples.")
  return examples


def _lines(path: Path) -> Iterator[tuple[int, str]]:
  with path.open("rb") as raw:
    wide = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
  with path.open(encoding="utf-16" if wide else "utf-8") as file:
    try:
      for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_LINE_CHARACTERS:
          raise UserError(f"{path}, line {number} is over {MAX_LINE_CHARACTERS:,} characters long.")
        # Joining files leaves byte-order marks at the start of later lines too.
        if text := line.lstrip("\ufeff").strip():
          yield number, text
    except UnicodeError:
      raise UserError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8 JSON Lines.") from None


def _example(row: Any, origin: str) -> Example:
  if not isinstance(row, dict):
    raise UserError(f"{origin} is not a JSON object. Put one JSON object on each line.")
  rest = dict(row)

  def take(*names: str) -> str | None:
    keys = [key for name in names for key in rest if key.strip().lower() == name]
    value = rest.pop(keys[0]) if keys else None
    if value is not None and not isinstance(value, str | int | float):
      raise UserError(f"{origin}: '{keys[0]}' must be text or a number, not {value!r:.60}.")
    return None if value is None else str(value).strip()

  question, answer, solution = take("question", "problem"), take("answer"), take("solution")
  if not question or not answer:
    lacking = "answer" if question else "question"
    raise UserError(f"{origin} has no '{lacking}'. Its fields are: {abridge(row, 10)}.")
  if _GSM8K_MARKER in answer:
    solution, answer = solution or answer, answer.rpartition(_GSM8K_MARKER)[2].strip()
  return Example(question, answer, solution or None, rest, origin)
