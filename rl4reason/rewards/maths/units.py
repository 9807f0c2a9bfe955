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
  ("lb pound", "g", "453.59237"),
  ("tonne", "g", "1000000"),
  ("ml milliliter millilitre", "l", "1/1000"),
  ("l liter litre", "l", "1"),
  ("gal gallon", "l", "3.785411784"),
  ("qt quart", "l", "0.946352946"),
  ("pt pint", "l", "0.473176473"),
  ("cup", "l", "0.2365882365"),
  ("tbsp tablespoon", "l", "0.01478676478125"),
  ("tsp teaspoon", "l", "0.00492892159375"),
  ("euro eur", "euro", "1"),
  ("yen", "yen", "1"),
  ("cent", "dollar", "1/100"),
  ("dollar usd", "dollar", "1"),
  ("% percent", "%", "1"),
  ("° deg degree", "°", "1"),
  ("rad radian", "rad", "1"),
)
_KNOWN = {name: (base, Fraction(size)) for names, base, size in _TABLE for name in names.split()}
_SYMBOLS = {*"NJKWVACF", "mph", "kph", "Hz", "eV", "mol"}
_POWERS = {"square": 2, "sq": 2, "squared": 2, "cubic": 3, "cu": 3, "cubed": 3}
_SPELT_OUT = {"mph": ["mi", "/", "h"], "kph": ["km", "/", "h"], "kmph": ["km", "/", "h"]}
# Other names for one thing. Two descriptions must share a word once these are applied.
_SYNONYMS = {
  "celsiu": "c",
  "centigrade": "c",
  "fahrenheit": "f",
  "kelvin": "k",
  "newton": "n",
  "joule": "j",
  "watt": "w",
  "volt": "v",
  "amp": "a",
  "ampere": "a",
  "hertz": "hz",
  "mole": "mol",
  "people": "person",
  "children": "child",
  "men": "man",
  "women": "woman",
}
# These say nothing of what is measured.
_FILLERS = {"/", "per", "of", "the", "in", "each", "total", "all", "unit", "units", *_POWERS}
_SCALES = {
  "hundred": 100,
  "thousand": 10**3,
  "million": 10**6,
  "billion": 10**9,
  "trillion": 10**12,
}
# These would change what the number says, so they are no unit.
_QUALIFIERS = {
  *("not", "no", "less", "more", "fewer", "greater", "than", "least", "most", "maybe", "perhaps"),
  *("possibly", "wrong", "incorrect", "plus", "minus", "factorial", "dozen", "half", "halves"),
  *("third", "thirds", "tenth", "tenths", "squared", "cubed", "mod", "modulo"),
}
_WORD = re.compile(r"([A-Za-z]+|[%°])\.?(?:[ ~]?\^ ?\{? ?(-?\d) ?\}?)?|/")
_START = re.compile(r"[%°]|(?<![A-Za-z\\])[A-Za-z]")
_TAIL = re.compile(rf"(?:(?:{_WORD.pattern})[ ~*]?)++")
_ANGLE = re.compile(r"""(\d+) ?°[ ~]?([\d.]+) ?'(?:[ ~]?([\d.]+) ?(?:''|"))?""")
_PRIMED = re.compile(r"""([\d.]+) ?(''|"|')""")
_LONGEST = 80


@dataclasses.dataclass(frozen=True)
class Unit:
  """A unit as powers of base units, its size in those, and any words that are not units."""

  bases: frozenset[tuple[str, int]]  # With their powers. Empty if no known unit is named.
  size: Fraction
  nouns: frozenset[str]  # The other words, such as "apple" or "north".

  def may_describe_the_same(self, other: "Unit") -> bool:
    """Returns False for apples and pears, and for apples and metres. Bases are not compared."""
    if self.nouns and other.nouns:
      return bool(self.nouns & other.nouns)
    return not ((self.nouns and not self.bases) or (other.nouns and not other.bases))

  def is_only(self, base: str) -> bool:
    return self.bases == {(base, 1)}


def split_unit(text: str) -> tuple[str, Unit | None]:
  """Returns the scalar of a normalised answer, and the unit or nouns that follow it, if any."""
  if angle := _ANGLE.fullmatch(text):
    text = f"({angle[1]}+{angle[2]}/60+{angle[3] or 0}/3600)°"
  elif length := _PRIMED.fullmatch(text):
    text = f"{length[1]}~{'ft' if length[2] == chr(39) else 'inches'}"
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
    unit, rest = _read_unit(words)
    if not _QUALIFIERS.intersection(rest):
      return scalar, unit if unit.bases or unit.nouns else None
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


def _read_unit(words: list[tuple[str, int]]) -> tuple[Unit, list[str]]:
  """Returns the unit that `words` start with, and the words that are left, in lower case."""
  words = [(x, power) for word, power in words for x in _SPELT_OUT.get(word, [word])]
  factors: list[tuple[str, Fraction, int]] = []
  sign, raised, used = 1, 1, 0
  for word, power in words:
    if word in ("/", "per"):
      sign = -1
    elif word in ("squared", "cubed") and factors:
      factors[-1] = (*factors[-1][:2], factors[-1][2] * _POWERS[word])
    elif word in _POWERS and word not in _QUALIFIERS:
      raised = _POWERS[word]
    elif (known := _look_up(word)) and not (word == "in" and factors and words[used + 1 :]):
      factors.append((*known, sign * raised * power))
      raised = 1
    else:
      break
    used += 1
  size = Fraction(1)
  for _, factor, power in factors:
    size *= factor**power
  rest = [word.lower() for word, _ in words[used:]]
  nouns = frozenset(_singular(word) for word in rest if word not in _FILLERS)
  return Unit(frozenset((base, power) for base, _, power in factors), size, nouns), rest


def _singular(word: str) -> str:
  """Returns one spelling for a noun and its plural, which need not be a real word."""
  word = word.removesuffix("s") if len(word) > 2 else word
  return re.sub(r"(?<=...)(?:ie|y|e|se?)$", "", _SYNONYMS.get(word, word))
