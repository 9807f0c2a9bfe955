"""The numbers that a question gives, and those that a solution may use without being given them."""

import re
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from rl4reason.consistency.steps import sentences
from rl4reason.consistency.tokens import NUMERAL
from rl4reason.rewards.arithmetic import exact
from rl4reason.rewards.maths.words import in_digits

_NUMBER = re.compile(
  rf"(?:(\d{{1,9}}) (?:and )?)?(\d{{1,9}})/([1-9]\d{{0,8}})|({NUMERAL})( ?\\?%| percent| cents?\b)?"
  r"|([a-z]+(?:-[a-z]+)?)"
)
_MULTIPLES = {"twice": 2, "double": 2, "doubled": 2, "doubles": 2, "thrice": 3, "triple": 3}
_MULTIPLES |= {"tripled": 3, "triples": 3, "quadruple": 4, "dozen": 12, "hundred": 100}
_PARTS = {"half": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5, "sixth": 6, "tenth": 10}
# Common knowledge, by a pattern for the words that call for it.
_CONSTANTS = {
  "minute|hour|second": (60, 3600),
  "hour": (24,),
  "week|day|daily": (7, 2, 5),
  "month": (4, 12, 28, 30, 31),
  "year|annual": (12, 52, 365),
  r"inch|f[eo]{2}t|yard|mile": (3, 12, 36, 5280),
  "ounce|pound|ton|gallon|quart|pint|cup": (4, 8, 16, 128, 2000),
  r"gram|kg|met[er]{2}|km|cm|lit[er]{2}|ml": (100, 1000),
  "percent|%|cent": (100,),
  "quarter|dime|nickel|penn": (5, 10, 25, 100),
  "decade|century": (10, 100),
  "leg|wheel|side": (4, 6, 8),
}


class Given(NamedTuple):
  """A number in the question."""

  forms: frozenset[Fraction]  # What a solution may write for it, such as 20, 0.2 or 0.8 for 20%.
  sentence: int
  is_numeral: bool


def givens_in(question: str) -> list[Given]:
  """Returns the question's numbers, in digits or in words, apart from 1."""
  return [
    Given(frozenset(forms), number, is_numeral)
    for number, (_, sentence) in enumerate(sentences(question))
    for forms, is_numeral in numbers_in(sentence)
    if forms != {1}
  ]


def constants_for(text: str) -> set[Fraction]:
  """Returns the numbers that need no source in a text on this subject, such as 60 for hours."""
  text = text.lower()
  found = [x for pattern, values in _CONSTANTS.items() if re.search(pattern, text) for x in values]
  return {Fraction(0), Fraction(1), Fraction(2)} | {
    form for x in found for form in (Fraction(x), Fraction(1, x), Fraction(x, 100))
  }


def numbers_in(text: str) -> Iterator[tuple[set[Fraction], bool]]:
  """Yields the forms of each number in a text, and whether it is written in digits."""
  for whole, top, bottom, digits, percent, word in _NUMBER.findall(text.lower()):
    if top:
      share = Fraction(int(top), int(bottom))
      yield {share + int(whole or 0), share, Fraction(bottom), Fraction(top), 1 - share}, True
    elif percent:
      share = exact(digits.replace(",", "")) / 100
      yield {scale * x for x in (share, 1 - share, 1 + share) for scale in (1, 100)}, True
    elif digits:
      yield {exact(digits.replace(",", ""))}, True
    elif forms := _spelt(word) or set().union(*map(_spelt, word.split("-"))):
      yield forms, False


def _spelt(word: str) -> set[Fraction]:
  if parts := _PARTS.get(word.removesuffix("s")):
    return {Fraction(parts), *(Fraction(n, parts) for n in range(1, parts))}
  digits = in_digits(word)
  value = int(digits) if digits.isdecimal() else _MULTIPLES.get(word)
  return {Fraction(value)} if value else set()
