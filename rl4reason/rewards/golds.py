"""Reads gold answers as data sets really write them, and knows the ones that are missing."""

import ast
import re

from rl4reason.rewards.arithmetic import MAX_CHARACTERS

# "None" and "Na" are real answers, so the last group keeps its case.
_MISSING = re.compile(
  r"(?i:#?n/a|n\.a\.|<na>|not ?found|tbd|todo|proof|missing)|NA|NaN|nan|null|NULL|[-?]*"
  r"|#(?:NAME\?|VALUE!|REF!|DIV/0!|NUM!|NULL!|SPILL!|CALC!|ERROR!|#+)|Err:\d{3}"
)
# A spreadsheet turns 1/2 into a date, and rounds a long integer to six digits.
_SPREADSHEET_DAMAGE = re.compile(
  r"\d\d?-(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)|\d\.\d{5}E\+(?:1[1-9]|[2-9]\d)"
)
_BRACKETED_UNIT = re.compile(r"(.*[\d}])\s+\(([A-Za-z][A-Za-z .'/-]+|[$%mgsL])\)")
_LISTED_ITEM = re.compile(r"""\[\s*(['"])((?:(?!\1).)*)\1\s*\]""")


def is_missing(gold: str) -> bool:
  """Returns whether `gold` is a placeholder or a spreadsheet's damage, and so no answer at all."""
  return bool(_MISSING.fullmatch(gold.strip()) or _SPREADSHEET_DAMAGE.fullmatch(gold.strip()))


def readings(gold: str) -> list[str]:
  """Returns the texts that `gold` stands for. A response that equals any of them is right.

  `9 (apples)` is also 9 apples, and the printed list `['5']` is also its one item.
  """
  if is_missing(gold) or len(gold) > MAX_CHARACTERS:
    return []
  gold = gold.strip()
  if items := _printed_list(gold):
    inner = readings(items[0]) if len(items) == 1 else [f"({', '.join(items)})"]
    return [*inner, gold] if inner else []
  if gold.endswith(")") and (match := _BRACKETED_UNIT.fullmatch(gold)):
    return [rf"{match[1]} \text{{ {match[2].replace('$', 'dollars')}}}", gold]
  return [gold]


def _printed_list(text: str) -> list[str]:
  """Returns the items of a list of strings as Python prints it, or nothing for other text."""
  if not re.match(r"""\[\s*['"]""", text):
    return []
  text = re.sub(r"""(?<!\\)(?:\\[nr])+(?=['"]\s*[,\]])""", "", text)  # An item's last line break.
  # Python's own reading would take the \f of a lone backslash for a form feed.
  if "\\\\" not in text and (single := _LISTED_ITEM.fullmatch(text)):
    return [single[2]]
  try:
    items = ast.literal_eval(text if "\\\\" in text else text.replace("\\", "\\\\"))
  except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
    return []
  return list(dict.fromkeys(map(str, items))) if isinstance(items, list) else []
