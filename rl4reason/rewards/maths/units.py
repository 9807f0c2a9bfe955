"""Splits a unit from the scalar before it."""

import dataclasses
import re
from fractions import Fraction

# Names, then the base unit and how many of it each one is.
_TABLE = (
  ("mm millimeter millimetre", "m", "1/1000"),
  ("cm centimeter centimetre", "m", "1/100"),
  ("m meter metre", "m", "1"),
  ("km kilometer kilometre", "m", "1000"),
  ("in inch inches", "m", "0.0254"),
  ("ft foot feet", "m", "0.3048"),
  ("yd yard", "m", "0.9144"),
  ("mi mile", "m", "1609.344"),
  ("ms millisecond", "s", "1/1000"),
  ("s sec second", "s", "1"),
  ("min minute", "s", "60"),
  ("h hr hour", "s", "3600"),
  ("day", "s", "86400"),
  ("week", "s", "604800"),
  ("month", "month", "1"),
  ("yr year", "month", "12"),
  ("mg milligram", "g", "1/1000"),
  ("g gram", "g", "1"),
  ("kg kilogram", "g", "1000"),
  ("oz ounce", "g", "28.349523125"),
  ("lb", "g", "453.59237"),
  ("ml milliliter millilitre", "l", "1/1000"),
  ("l liter litre", "l", "1"),
  ("cent", "dollar", "1/100"),
  ("dollar usd", "dollar", "1"),
  ("% percent", "%", "1"),
  ("° deg degree", "°", "1"),
  ("rad radian", "rad", "1"),
)
_KNOWN = {name: (base, Fraction(size)) for names, base, size in _TABLE for name in names.split()}
_SYMBOLS = {*"NJKWVACF", "mph", "kph", "Hz", "eV", "mol"}
_SCALES = {
  "hundred": 100,
  "thousand": 10**3,
  "million": 10**6,
  "billion": 10**9,
  "trillion": 10**12,
}
_POWERS = {"square": 2, "sq": 2, "squared": 2, "cubic": 3, "cu": 3, "cubed": 3}
# These would change what the number says, so they are no unit.
_QUALIFIERS = {
  *("not", "no", "less", "more", "fewer", "greater", "than", "least", "most", "maybe", "perhaps"),
  *("possibly", "wrong", "incorrect", "plus", "minus", "factorial", "dozen", "half", "halves"),
  *("third", "thirds", "tenth", "tenths", "squared", "cubed", "mod", "modulo"),
}
_WORD = re.compile(r"([A-Za-z]+|[%°])\.?(?:[ ~]?\^ ?\{? ?(-?\d) ?\}?)?|/")
_START = re.compile(r"[%°]|(?<![A-Za-z\\])[A-Za-z]")
_TAIL = re.compile(rf"(?:(?:{_WORD.pattern})[ ~*]?)++")
_LONGEST = 80


@dataclasses.dataclass(frozen=True)
class Unit:
  bases: frozenset[tuple[str, int]]  # With their powers.
  size: Fraction

  def is_only(self, base: str) -> bool:
    return self.bases == {(base, 1)}


def split_unit(text: str) -> tuple[str, Unit | None]:
  """The scalar, and its unit if that is one we know. Other nouns ("apples") are dropped."""
  for start in _START.finditer(text, max(1, len(text) - _LONGEST)):
    scalar, tail = text[: start.start()], text[start.start() :]
    if not _TAIL.fullmatch(tail) or not re.search(r"(?:[\d})!]|\\pi)[ ~]?$", scalar[-5:]):
      continue
    words = [(word[1] or "/", int(word[2] or 1)) for word in _WORD.finditer(tail)]
    if not _starts_unit(words[0][0], scalar[-1]):
      continue
    if tail[0] in "%°" and re.search(r"[%°]|\\(?:sin|cos|tan|cot|sec|csc)", scalar):
      break  # It belongs to the last number alone.
    scalar = scalar.rstrip(" ~")
    while words and (scale := _SCALES.get(words[0][0].lower())):
      scalar, words = f"({scalar})*{scale}", words[1:]
    unit = _known_unit(words)
    if unit or not any(word.lower() in _QUALIFIERS for word, _ in words):
      return scalar, unit
  return text, None


def _starts_unit(word: str, before: str) -> bool:
  """Letters that could be variables are a unit only when the writer set them apart."""
  known = _look_up(word) is not None or word in _SYMBOLS
  if word in "%°" or before == "~":
    return known or len(word) > 2
  is_noun = before == " " and len(word) > 3 and bool(re.search("[aeiou].|.[aeiou]", word[1:]))
  return is_noun or (known and len(word) > 1 and word not in ("mg", "in", "ml", "hr", "ms"))


def _look_up(word: str) -> tuple[str, Fraction] | None:
  name = word if len(word) == 1 and word != "L" else word.lower()
  return _KNOWN.get(name) or (_KNOWN.get(name.removesuffix("s")) if len(name) > 2 else None)


def _known_unit(words: list[tuple[str, int]]) -> Unit | None:
  factors: list[tuple[str, Fraction, int]] = []
  sign = raised = 1
  for word, power in words:
    if word in ("/", "per"):
      sign = -1
    elif word in ("squared", "cubed") and factors:
      factors[-1] = (*factors[-1][:2], factors[-1][2] * _POWERS[word])
    elif word in _POWERS:
      raised = _POWERS[word]
    elif known := _look_up(word):
      factors.append((*known, sign * raised * power))
      raised = 1
    else:
      return None
  size = Fraction(1)
  for _, factor, power in factors:
    size *= factor**power
  return Unit(frozenset((base, power) for base, _, power in factors), size) if factors else None
