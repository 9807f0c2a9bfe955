"""Finds the boxed answer in a worked solution or a response."""

import re

_OPENING = re.compile(r"\\(?:boxed|fbox)\s*+(?:\{|(-?[0-9]++(?:\.[0-9]++)?))")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)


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
