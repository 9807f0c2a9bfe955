"""Answers that are read, not calculated: words, times of day, dates and numerals in a base."""

import re
from fractions import Fraction

_ONES = "zero one two three four five six seven eight nine"
_TEENS = "ten eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBERS = f"{_ONES} {_TEENS}".split() + [
  tens + ones for tens in _TENS.split() for ones in ["", *_ONES.split()[1:]]
]
_CLOCK = re.compile(r"(\d{1,2})(?::([0-5]\d))?(?::([0-5]\d))?(?:([ap])\.?m\.?)?", re.IGNORECASE)
_DATE = re.compile(r"\d{1,2}/\d{1,2}/\d{4}|\d{4}-\d\d-\d\d")
_BASE = re.compile(r"(-?)\(?([0-9A-F]{1,200})(?:\.([0-9A-F]{1,200}))?\)?_\{?(\d\d?|[a-z]+)\}?")


def bare(text: str) -> str:
  """Removes spaces, except between digits, because 1 1/2 is not 11/2."""
  return re.sub(r"(?<!\d)[ ~]|[ ~](?!\d)", "", text)


def in_digits(text: str) -> str:
  """Rewrites a spelt-out number below a hundred in digits, and leaves other text unchanged."""
  word = re.sub("[- ~]", "", text).lower()
  return str(_NUMBERS.index(word)) if word in _NUMBERS else text


def same_words(a: str, b: str) -> bool | None:
  """Compares two words, times or dates, which arithmetic would misread. Otherwise returns None."""
  x, y = bare(a), bare(b)
  if _is_word(x) and _is_word(y):
    if x.casefold() == y.casefold():
      return len(x) > 1 or x.upper() in "ABCDE"  # Options have no case; variables do.
    # A list of words keeps its order, whether commas or spaces part them.
    if ("," in a) != ("," in b) and _word_sequence(a) == _word_sequence(b):
      return True
    listed = re.search(r"\b(?:and|or)\b|,", a)
    return None if listed or (_is_product(a) and _is_product(b)) else False
  if _DATE.fullmatch(x) and _DATE.fullmatch(y):
    return list(map(int, re.findall(r"\d+", x))) == list(map(int, re.findall(r"\d+", y)))
  clocks = [
    clock for text in (x, y) if (clock := _CLOCK.fullmatch(text)) and (clock[2] or clock[4])
  ]
  if len(clocks) < 2:
    return None
  # "4:30" may leave out the gold's p.m., as it may leave out a unit.
  one_lacks_half = sum(bool(clock[4]) for clock in clocks) == 1
  lenient = one_lacks_half and all(0 < int(clock[1]) <= 12 for clock in clocks)
  first, second = (_time(clock, lenient) for clock in clocks)
  return first == second


def is_prose(text: str) -> bool:
  """Returns whether a scalar has a word that is followed by a space and a number or a word."""
  found = re.findall(r"(?<![\\a-zA-Z])([A-Z][a-z]+|[a-z]{2,})[:,]?[ ~]+(?=[a-zA-Z\d])", text)
  return any(x in ("is", "to", "of") or (len(x) > 2 and not _is_product(x)) for x in found)


def same_numeral(a: str, b: str) -> bool | None:
  """Compares numerals of which one or both state a base. Returns None if neither does.

  52_8 equals 42, and it also equals 52 written without its base.
  """
  texts = bare(a), bare(b)
  values = [_in_base(text) for text in texts]
  if values == [None, None]:
    return None
  if None not in values:
    return values[0] == values[1]
  (numeral, plain), value = (texts if values[0] else texts[::-1]), values[0] or values[1]
  digits = re.sub("[()]", "", numeral.partition("_")[0])
  return plain.lstrip("0") == digits.lstrip("0") or plain == value


def _in_base(text: str) -> str | None:
  if not (match := _BASE.fullmatch(text)) or not (match[2][1:] or match[2].isdigit()):
    return None
  sign, whole, places, base = match.groups("")
  try:
    radix = int(in_digits(base))
    return str(Fraction(int(sign + whole + places, radix), radix ** len(places))) if radix else None
  except ValueError:
    return None


def _word_sequence(text: str) -> list[str]:
  return re.findall(r"[^ ~,]+", text.casefold())


def _is_word(text: str) -> bool:
  return text.replace("'", "").replace(".", "").replace(",", "").isalpha()


def _is_product(text: str) -> bool:
  """Returns whether letters are a product of variables, like "mgh", and not a word or an order."""
  letters = sorted(map(ord, bare(text)))
  in_a_row = letters == list(range(letters[0], letters[0] + len(letters)))
  unpronounced = in_a_row or len(letters) < 3 or not re.search("[aeiou]", text)
  return unpronounced and not text.isupper() and text.lower() != "no"


def _time(clock: re.Match[str], twelve_hours: bool) -> tuple[int, int, int]:
  hour, half = int(clock[1]), (clock[4] or "").lower()
  if half or twelve_hours:
    hour = hour % 12 + 12 * (half == "p" and not twelve_hours)
  return hour, int(clock[2] or 0), int(clock[3] or 0)
