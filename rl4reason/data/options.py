"""The options of multiple-choice questions."""

import ast
import re
import string
from collections.abc import Mapping
from typing import Any

from rl4reason.data.values import as_text
from rl4reason.runtime.errors import UserError

_LETTERS = string.ascii_uppercase
_LABELLED = re.compile(r"\s*\(?([A-Za-z1-9])\s?(?:\)|[.:]\s)\s*(.*)", re.DOTALL)
_MAX_WRITTEN_LIST = 100_000


def read_options(value: Any) -> dict[str, str] | None:
  """Options by label, from a list (perhaps written out in a cell), a dict, or ARC's two lists."""
  if not value:
    return None
  if isinstance(value, str):
    value = _written_list(value)
  if isinstance(value, dict) and isinstance(value.get("text"), list):
    value = dict(zip(value.get("label") or _LETTERS, value["text"], strict=False))
  if isinstance(value, dict):
    return {as_text(label): as_text(text) for label, text in value.items() if text is not None}
  if not isinstance(value, list | tuple) or len(value) > len(_LETTERS):
    raise UserError(f"the options must be a list of at most {len(_LETTERS)}, not {value!r:.60}")
  texts = [as_text(item) for item in value]
  return _labelled(texts) or dict(zip(_LETTERS, texts, strict=False))


def listed_in(question: str, answer: str) -> dict[str, str] | None:
  """The options on the last lines of a question, if `answer` is one of their labels."""
  lines = question.splitlines()
  for start in range(max(1, len(lines) - len(_LETTERS)), len(lines) - 1):
    if (options := _labelled(lines[start:])) and answer in options:
      return options
  return None


def with_options(question: str, options: Mapping[str, str]) -> str:
  """The question as a model must see it. One that already lists its options is left alone."""
  if all(re.search(rf"{re.escape(k)}\W+{re.escape(x)}", question) for k, x in options.items()):
    return question
  return "\n".join([question, "", *(f"{label}) {text}" for label, text in options.items())])


def label_of(answer: str, options: Mapping[str, str], *, is_index: bool) -> str:
  """The label that `answer` gives: itself, its option's text, or an index from 0 as in MMLU."""
  labels = list(options)
  if not answer or answer in options:
    return answer
  if (letter := answer.strip("().").upper()) in options:
    return letter
  index = int(answer) if re.fullmatch("[0-9]{1,2}", answer) else len(labels)
  same = [label for label, text in options.items() if answer in (text, f"{label}) {text}")]
  if index < len(labels) and (is_index or not same):
    return labels[index]
  if same:
    return same[0]
  raise UserError(
    f"the answer {answer!r:.40} is no label ({', '.join(labels)}), no option's text, "
    "and no index counted from 0"
  )


def _labelled(texts: list[str]) -> dict[str, str] | None:
  """Texts such as "A) 12" by label, if the labels run A, B, C or 1, 2, 3."""
  matches = [match for text in texts if (match := _LABELLED.fullmatch(text))]
  labels = "".join(match[1] for match in matches).upper()
  if len(matches) == len(texts) and labels in (_LETTERS[: len(texts)], "123456789"[: len(texts)]):
    return {label: match[2] for label, match in zip(labels, matches, strict=True)}
  return None


def _written_list(text: str) -> Any:
  if not text.startswith(("[", "{")):
    return text.splitlines() if "\n" in text else text.split("|") if "|" in text else text
  try:
    return ast.literal_eval(text) if len(text) <= _MAX_WRITTEN_LIST else text
  except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
    return text
