"""Finds numbers and arithmetic in text, and evaluates them exactly. Nothing is ever run."""

import collections
import operator
import re
from decimal import Decimal
from fractions import Fraction

from rl4reason.data.example import Example
from rl4reason.rollouts.responses import Response

MAX_CHARACTERS = 10_000
_TOKEN = re.compile(r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+|\S")
_BINARY = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_BINDING = {"(": 0, "+": 1, "-": 1, "*": 2, "/": 2, "negate": 3}

# Between groups of three digits: a comma, or one of LaTeX's and Unicode's ways to write a mark.
_GROUP_MARK = r"\{,\}|,\\! ?|\\[,;: !]|[,'\u00a0\u2009\u202f]"
# A minus sign counts only where it cannot be a subtraction or a hyphen.
_NUMBER = re.compile(
  r"(?P<minus>(?<![\w)%])[-\u2212](?:\\?\$)?)?"
  rf"(?P<digits>(?:[0-9]{{1,3}}(?:(?:{_GROUP_MARK})[0-9]{{3}})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?"
  r"|(?<![\w.])\.[0-9]+)"
)
# Notation in which the last run of digits is only a part of the value. Each ends the text.
_DIGITS = r"[0-9]++(?:\.[0-9]++)?"
_COMPOUND = re.compile(
  rf"""(?:(?<![\w)%])-)?(?<![0-9.])(?:
    (?:[0-9]+\ ?)?\\[dt]?frac\{{[^{{}}]+\}}\{{[^{{}}]*[0-9]   # \frac{{1}}{{2
  | (?:{_DIGITS}\ ?)?(?:\\sqrt\{{|sqrt\(|\u221a){_DIGITS}
  | (?:{_DIGITS}\ ?(?:\\times|\\cdot|[x*\u00d7])\ ?)?{_DIGITS}\^\{{?-?{_DIGITS}
  | {_DIGITS}(?:[eE][-+]?|:)[0-9]+                          # 1e5, and the time 3:45
  | (?:[0-9]+\ (?=[0-9]/))?{_DIGITS}/{_DIGITS}
  | (?<![0-9]\ )[1-9][0-9]{{0,2}}(?:\ [0-9]{{3}})+          # 38 600
  )\Z""",
  re.VERBOSE,
)
_MULTIPLIER = re.compile(r" ?(?:\\pi\b|\u03c0)| (?:hundred|thousand|[mb]illion|trillion)\b")
_UNIT_POWER = re.compile(r"(?:[A-Za-z]\}?\^|_)\{?-?\Z")
_LONGEST_QUANTITY = 200
_MOST_DIGITS = 1000


def exact(digits: str) -> Fraction:
  """Returns the exact value of a decimal numeral, which may be longer than `int` accepts."""
  return Fraction(Decimal(digits))


def calculate(text: str) -> Fraction | None:
  """Returns the value of an arithmetic expression, or None for other text or division by zero."""
  if len(text) > MAX_CHARACTERS:
    return None
  values: list[Fraction] = []
  pending = ["("]

  def apply_down_to(binding: int) -> None:
    while _BINDING[pending[-1]] >= binding:
      name, right = pending.pop(), values.pop()
      values.append(-right if name == "negate" else _BINARY[name](values.pop(), right))

  wants_value = True
  try:
    for token in [*_TOKEN.findall(text), ")"]:
      if not pending:
        return None
      if wants_value and token in "(-+":
        pending += {"(": ["("], "-": ["negate"], "+": []}[token]
      elif wants_value and token.strip(".")[:1] in set("0123456789"):
        values.append(exact(token))
        wants_value = False
      elif not wants_value and token == ")":
        apply_down_to(1)
        pending.pop()
      elif not wants_value and token in _BINARY:
        apply_down_to(_BINDING[token])
        pending.append(token)
        wants_value = True
      else:
        return None
  except ZeroDivisionError:
    return None
  return None if pending else values[0]


def numbers_in(text: str) -> list[Fraction | None]:
  """Returns every decimal number in `text`, with None for one of over 1,000 characters."""
  return [_value(match) for match in _NUMBER.finditer(text)]


def places_of(text: str, value: Fraction) -> list[int]:
  """Returns the offset of each number in `text` that has this value."""
  return [match.start() for match in _NUMBER.finditer(text) if _value(match) == value]


def last_quantity(text: str) -> tuple[str, int, int] | None:
  """Returns the last number in `text`, with where it starts and ends.

  A fraction, a power or a root is taken whole. The 2 of "cm^2" or "x_2" is no number of its own.
  """
  numbers = (
    x
    for x in _NUMBER.finditer(text)
    if not _UNIT_POWER.search(text, max(0, x.start() - 5), x.start())
  )
  if not (last := collections.deque(numbers, maxlen=1)):
    return None
  start, end = last[0].span()
  written = "-" * bool(last[0]["minus"]) + _plain_digits(last[0])
  if compound := _COMPOUND.search(text, max(0, end - _LONGEST_QUANTITY), end):
    start, written = compound.start(), compound[0]
    written += "}" * (written.count("{") - written.count("}")) + ")" * written.count("(")
  if multiplier := _MULTIPLIER.match(text, end):
    written, end = written + multiplier[0], multiplier.end()
  return written, start, end


def as_number(text: str) -> Fraction | None:
  """Returns the value of a lone number, which may have a $ before it or a % or . after it."""
  match = _NUMBER.fullmatch(text.strip().removeprefix("$").rstrip("%."))
  return _value(match) if match else None


def mentions_answer(example: Example, response: Response) -> float:
  """Returns 1 if any number in the response is the answer. This is the most lenient grade."""
  gold = as_number(example.answer)
  return float(
    example.answer in response.text if gold is None else gold in numbers_in(response.text)
  )


def _value(match: re.Match[str]) -> Fraction | None:
  if len(match["digits"]) > _MOST_DIGITS:
    return None
  return Fraction(_plain_digits(match)) * (-1 if match["minus"] else 1)


def _plain_digits(match: re.Match[str]) -> str:
  return re.sub(_GROUP_MARK, "", match["digits"])
