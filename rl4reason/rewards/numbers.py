"""Finds numbers in text and compares them by value, so that 1,200 equals 1200.0."""

import collections
import re
from fractions import Fraction

from rl4reason.data.example import Example
from rl4reason.sampling.responses import Response

# A minus sign counts only where it cannot be a subtraction or a hyphen.
_NUMBER = re.compile(
  r"(?P<minus>(?<![\w)%])[-\u2212]\$?)?"
  r"(?P<digits>(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|(?<![\w.])\.[0-9]+)"
)
_MOST_DIGITS = 1000


def numbers_in(text: str) -> list[Fraction | None]:
  """Every decimal number in `text`, in order; None for one of over 1,000 characters."""
  return [_value(match) for match in _NUMBER.finditer(text)]


def places_of(text: str, value: Fraction) -> list[int]:
  """Where in `text` each number of that value starts."""
  return [match.start() for match in _NUMBER.finditer(text) if _value(match) == value]


def last_number(text: str) -> str | None:
  """The last decimal number in `text`, without its commas."""
  last = collections.deque(_NUMBER.finditer(text), maxlen=1)
  return "-" * bool(last[0]["minus"]) + last[0]["digits"].replace(",", "") if last else None


def as_number(text: str) -> Fraction | None:
  """The value of `text` if it is one number, with at most a $ before it or a % or . after it."""
  match = _NUMBER.fullmatch(text.strip().removeprefix("$").rstrip("%."))
  return _value(match) if match else None


def mentions_answer(example: Example, response: Response) -> float:
  """The most lenient grade: 1 if the answer is any of the numbers in the response."""
  gold = as_number(example.answer)
  return float(
    example.answer in response.text if gold is None else gold in numbers_in(response.text)
  )


def _value(match: re.Match[str]) -> Fraction | None:
  if len(match["digits"]) > _MOST_DIGITS:
    return None
  return Fraction(match["digits"].replace(",", "")) * (-1 if match["minus"] else 1)
