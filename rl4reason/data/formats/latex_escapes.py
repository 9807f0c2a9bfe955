"""Restores LaTeX that was written into JSON with single backslashes, where that is certain.

JSON reads the start of a command as an escape if it is b, f, n, r or t: "\\frac" becomes a form
feed and "rac". Any other command makes the JSON invalid, and is refused by the reader. A line
break is never taken for a command, since "\\ne" and "\\nu" are also how lines start.
"""

import logging
import re
from typing import Any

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
