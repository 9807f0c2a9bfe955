"""Finds the final answer of a response. Unfinished work has none."""

import re
from typing import Annotated

from rl4reason.data.values import last_boxed
from rl4reason.rewards.numbers import last_quantity
from rl4reason.rewards.protocol import hooks_of
from rl4reason.rollouts.responses import Finish
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.settings import Rule

AnswerFormat = Annotated[str, Rule("not blank", lambda text: bool(text.strip()))]

_THOUGHT_TAG = re.compile(r"<(/?)(?:think|thinking|thought|reasoning)>")
_SENTENCE_END = re.compile(r"[.!?](?=\s|$)|\n")
# What stays one answer over several lines: display maths, an environment, or a block of code.
_BLOCK = re.compile(
  r"(?s)\\\[.*?\\\]|\\\(.*?\\\)|\$\$.*?\$\$|\\begin\{([a-z*]+)\}.*?\\end\{\1\}"
  r"|```\w*\n(?P<code>.+?)```"
)
_LONGEST_SENTENCE = 200


def extract_answer(text: str, answer_format: str, finish: Finish | None = None) -> str | None:
  """Returns the final answer of a response, or None if it has none.

  Args:
    text: the response. Only what follows its thought is searched.
    answer_format: "boxed" takes the last box, and "last-number" the last number. Any other format
      is a marker: a tag such as "<answer>" takes what its last pair holds, and text such as "####"
      takes the line, or the display, that follows its last use.
    finish: why the response ended. After "length", the answer must be visibly complete.
  """
  if not _THOUGHT_TAG.fullmatch(answer_format):
    text = after_thought(text)
  if answer_format == "boxed":
    return last_boxed(text)
  if answer_format == "last-number":
    return _last_number(text, is_cut_off=finish == "length")
  if re.fullmatch(r"(?i)\\?box(ed)?(\{\})?|last[-_ ]?number", answer_format):
    raise UserError(f"'{answer_format}' would be a marker. Did you mean boxed or last-number?")
  return _after_marker(text, answer_format, is_cut_off=finish == "length")


def after_thought(text: str) -> str:
  """Returns what follows the last </think>, or nothing if a <think> is still open."""
  tags = list(_THOUGHT_TAG.finditer(text))
  if not tags:
    return text
  return text[tags[-1].end() :] if tags[-1][1] else ""


def written_as(answer: str, answer_format: str) -> str:
  """Returns the text from which `extract_answer` takes `answer`."""
  if answer_format == "boxed":
    return f"\\boxed{{{answer}}}"
  if answer_format == "last-number":
    return answer
  closing = closing_tag(answer_format)
  return f"{answer_format}{answer}{closing}" if closing else f"{answer_format} {answer}"


def closing_tag(marker: str) -> str:
  """Returns "</answer>" for "<answer>", and nothing for a marker that is no tag."""
  return f"</{marker[1:]}" if re.fullmatch(r"<\w+>", marker) else ""


def marker_of(reward: object) -> str | None:
  """Returns the text that announces the answer to `reward`, if its `answer_format` has one."""
  form = hooks_of(reward).answer_format
  return None if form in ("boxed", "last-number") else form


def _last_number(text: str, *, is_cut_off: bool) -> str | None:
  """Returns the last number in a response, if it can be taken as the final answer.

  In a response that was cut off, the last number is usually an intermediate step. It then counts
  only if the response is a bare numeral, or if its sentence is complete and either ends the
  response or calls it the answer.
  """
  if not (found := last_quantity(text)):
    return None
  answer, start, end = found
  if not is_cut_off or re.fullmatch(r"[^ =+*]*", text.strip()):
    return answer
  if not (stop := _SENTENCE_END.search(text, end)):
    return None
  sentence = _SENTENCE_END.split(text[max(0, start - _LONGEST_SENTENCE) : start])[-1]
  is_final = not text[stop.end() :].strip() or "answer" in sentence.casefold()
  return answer if is_final else None


def _after_marker(text: str, marker: str, *, is_cut_off: bool) -> str | None:
  if marker.endswith(":"):  # Markdown may close its emphasis before the colon: **Answer**: 7
    text = re.sub(rf"{re.escape(marker[:-1])}[*_]{{1,3}}:", lambda _: marker, text)
  closing = closing_tag(marker)
  _, found, after = text.rpartition(marker)
  after = after.lstrip(" \t\r\n*")
  if not closing and (block := _BLOCK.match(after)):
    inside = block["code"] or block[0]
    after = " ".join(inside.split()) + (after[block.end() :] or "\n")
  answer, end, _ = after.partition(closing or "\n")
  if not found or ((closing or is_cut_off) and not end):
    return None
  if answer.count("\\boxed") == 1 and not re.search(r"\d|\b(?:or|not)\b", _around_box(answer)):
    return last_boxed(answer)
  return answer.strip() or None


def _around_box(text: str) -> str:
  """Returns the prose around the one box of `text`, which may hold a second candidate."""
  before, _, rest = text.partition("\\boxed")
  return f"{before} {rest.replace(last_boxed(text) or '', '', 1)}"
