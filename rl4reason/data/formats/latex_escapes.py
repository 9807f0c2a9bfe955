"""Restores LaTeX that was written into JSON with single backslashes.

JSON reads the start of a command as an escape if it is b, f, n, r or t: "\\frac" becomes a form
feed and "rac". Any other command makes the JSON invalid, and is refused by the reader.
"""

import re
from typing import Any

_LETTERS = {"\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
# No text has these: a backspace, form feed or lone carriage return before a word, or a tab or line
# break before what is only the end of a command.
_CERTAIN = re.compile(
  r"[\b\f](?=[a-z]{2})|\r(?=ight|ho\b|angle|floor|ceil|m\b)"
  r"|\t(?=(?:imes|heta|riangle|herefore)(?![a-z])|(?:ext[a-z]{0,6}|frac|binom|ilde)\{)"
  r"|\n(?=eq(?:\d+(?![\w ]*[=.])| [^=])|abla\b|otin\b)"
)
# These could also start a line or a table's cell, so they count only inside maths.
_IN_MATHS = re.compile(r"\t(?=(?:an|anh|au|o|op)(?![a-z]))|\n(?=(?:e|u|eg|ot|mid)(?![a-z.]))")
_TANGENT = re.compile(r"\t(?=an[(^])")
_MATHS = re.compile(r"\$[^$]{1,200}\$")
# Whether a row's JSON text is worth a closer look. A search is far quicker if the pattern
# starts with the backslash itself.
SUSPECT = re.compile(
  r"\\(?<!\\\\)(?:[bf][a-z]{2}|r(?:ight|ho|angle|floor|ceil|m)|n(?:e[qg]?|u|ot(?:in)?|mid|abla)(?![a-z])"
  r"|t(?:imes|heta|riangle|herefore|ext|frac|binom|ilde|anh?(?![a-z])|au|op?(?![a-z])))"
)


def restore_latex(value: Any) -> Any:
  """Returns decoded JSON with the backslashes of LaTeX commands put back in its strings."""
  if isinstance(value, dict):
    return {key: restore_latex(item) for key, item in value.items()}
  if isinstance(value, list):
    return [restore_latex(item) for item in value]
  if not isinstance(value, str):
    return value
  if "\\" not in value:  # Otherwise its writer knew to double backslashes.
    value = _MATHS.sub(lambda maths: _IN_MATHS.sub(_as_command, maths[0]), value)
    value = _TANGENT.sub(_as_command, value)
  return _CERTAIN.sub(_as_command, value)


def _as_command(control: re.Match[str]) -> str:
  return "\\" + _LETTERS[control[0]]
