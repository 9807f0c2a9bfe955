"""Finds the program in a response."""

import functools
import re
from collections.abc import Collection
from typing import Any

from rl4reason.rewards.extraction import after_thought
from rl4reason.rollouts.responses import Response

_DEFINED = re.compile(r"(?m)^[ \t]*(?:async )?(?:def|class) +(\w+)")
_READS_INPUT = re.compile(r"\binput\b|\bstdin\b|\bopen\(0")
# Markdown wants a fence on a line of its own, and models also write "Here: ```python".
_FENCE_IN_A_LINE = re.compile(r"(?m)^(?=[^\n`]*[^\s`>])([^\n`]+)(```[\w+]*[ \t\r]*)$")
_TEXT_AFTER_A_FENCE = re.compile(r"(?m)^([ \t]*```)(?=<)")


def program_in(response: Response, names: Collection[str]) -> str:
  """Returns the fenced block that is most likely the program, or else the text before any fence.

  Args:
    response: only what follows its thought is searched.
    names: the functions that the program must define. Without any, it must read its input.
  """
  text = _FENCE_IN_A_LINE.sub(_on_its_own_line, after_thought(response.text))
  text = _TEXT_AFTER_A_FENCE.sub("\\1\n", text)
  ranked: list[tuple[bool, bool, bool, int, str]] = []
  for fence in (x for x in _markdown().parse(text) if x.type == "fence"):
    code, language = fence.content, fence.info.strip().lower()
    is_tagged = bool(re.match(r"py(?:thon)?3?\b", language))
    fits = bool({*names} & {*_DEFINED.findall(code)} if names else _READS_INPUT.search(code))
    is_closed = fence.map[1] - fence.map[0] == len(re.findall(r"[^\n]*\n|[^\n]+", code)) + 2
    # A lone fence may also close a block that the prompt opened.
    is_whole = is_closed or (response.finish != "length" and (is_tagged or fits))
    if is_whole and (is_tagged or not language):
      ranked.append((fits, is_tagged, "(" in code, len(ranked), code))
  return max(ranked)[-1] if ranked else re.split(r"(?m)^[ \t]*```", text, maxsplit=1)[0]


def _on_its_own_line(found: re.Match[str]) -> str:
  """Breaks the line before a fence. After a list's marker, the fence keeps its column."""
  is_item = re.fullmatch(r"\s*(?:[-*+]|\d+[.)]) +", found[1])
  return f"{found[1]}\n{' ' * len(found[1]) if is_item else ''}{found[2]}"


@functools.cache
def _markdown() -> Any:
  """Returns a parser of fences alone, which then takes one at any indent."""
  from markdown_it import MarkdownIt

  return MarkdownIt("zero").enable(["fence", "blockquote"]).disable("inline")
