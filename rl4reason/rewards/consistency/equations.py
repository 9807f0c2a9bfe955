"""Finds `expression = value` in a sentence. A restricted grammar parses it; nothing is run."""

import itertools
import operator
import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from rl4reason.rewards.arithmetic import exact

NUMERAL = r"(?:[0-9]{1,3}(?:,[0-9]{3}){1,9}(?![0-9])|[0-9]{1,30})(?:\.[0-9]{1,30})?|\.[0-9]{1,30}"
_MOST_TOKENS, _MOST_UNIT_WORDS, _MOST_BITS = 60, 4, 2000
_MARK = re.compile(r"<<([^<>]{1,300})>>")
_TOKEN = re.compile(rf"{NUMERAL}|[^\W\d]+(?:['\u2019-][^\W\d]+)*|\S")
_FRACTION = re.compile(r"\\[dt]?frac\s?\{([^{}]{1,200})\}\s?\{([^{}]{1,200})\}")
_REWRITES = [
  (re.compile(pattern), replacement)
  for pattern, replacement in (
    (r"\\(?:times|cdot)|[\u00d7\u00b7\u22c5]|\b(?:multiplied by|times)(?= \$?\d)", " * "),
    (r"\\div|\u00f7|\bdivided by\b", " / "),
    (r"\bplus\b", " + "),
    (r"[\u2212\u2013]|\bminus\b", " - "),
    (r"\\approx|\u2248|\bequals\b", " = "),
    (r"\*\*|\\[,;!()[\]]|\\(?:left|right|boxed)|\\?[$\u00a3\u20ac&]|\\(?=[% ])", ""),
    (r"(?<![\d.])(\d{1,9}) (\d{1,9}/\d{1,9})", r"(\1+\2)"),
    (r"(?<=[\d%)]) ?[xX] ?(?=[\d(.])|(?<=[a-z]{2}) [xX] (?=[\d(.])", " * "),
    (r"(?<=[\d%)]) of (?:the )?(?=[\d(])", " * "),
    (r"/ ?(?=[^\W\d]{2})", " "),  # As in miles/hour.
  )
]
_JOINING = ("and", "or", "but", "so", "then", "is", "to", "from", "by")
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_BINDING = {"+": 1, "-": 1, "*": 2, "/": 2, "^": 3}

Tree = Fraction | tuple[str, "Tree", "Tree"]


class Equation(NamedTuple):
  tree: Tree
  value: Fraction  # As stated.
  holds: bool


def equations_in(sentence: str) -> Iterator[Equation]:
  """Calculator marks if there are any, or else what the text itself says."""
  for text in _MARK.findall(sentence) or [sentence]:
    sides = [list(x) for is_sign, x in itertools.groupby(_tokens(text), "=".__eq__) if not is_sign]
    for left, right in itertools.pairwise(sides):
      if (result := _result(right)) and (readings := list(_readings(left))):
        true = [tree for tree, value in readings if _agrees(value, *result)]
        yield Equation(true[0] if true else readings[0][0], result[0], bool(true))


def leaves(tree: Tree) -> list[Fraction]:
  return [*leaves(tree[1]), *leaves(tree[2])] if isinstance(tree, tuple) else [tree]


def _tokens(text: str) -> list[str]:
  """Numerals, operators and other marks. A few words after a number are its unit, and go."""
  text = re.sub(
    r"\\(?:text\w{0,2}|math\w\w) ?\{([^{}]{0,200})\}", r" \1 ", text.replace("{,}", ",")
  )
  for _ in range(4):
    text = _FRACTION.sub(r"((\1)/(\2))", text)
  for pattern, replacement in _REWRITES:
    text = pattern.sub(replacement, text)
  found: list[str] = []
  for is_word, run in itertools.groupby(_TOKEN.findall(text), lambda x: x[0].isalpha()):
    if not is_word:
      found += ({"{": "(", "[": "(", "}": ")", "]": ")"}.get(x, x) for x in run)
    elif len((words := list(run))[-1]) == 1 and len(words) == 1 and words[0] not in "gmsL":
      found.append("variable")
    else:
      is_unit = len(words) <= _MOST_UNIT_WORDS and words[-1].lower() not in _JOINING
      found.append("unit" if is_unit and found and _ends_value(found[-1]) else "word")
  # Between two numbers, words are no unit: they part one clause from the next.
  pairs = itertools.zip_longest(found, found[1:], fillvalue="=")
  return [x for x, after in pairs if x != "unit" or after not in "+-*/)="]


def _ends_value(token: str) -> bool:
  return token[-1] in "0123456789%)"


def _readings(tokens: Sequence[str]) -> Iterator[tuple[Tree, Fraction]]:
  """The operations that `tokens` may end with, longest first. Part of some algebra is none."""
  tail = list(itertools.takewhile(_is_arithmetic, reversed(tokens[-_MOST_TOKENS:])))[::-1]
  before = tokens[-len(tail) - 1 :][:1] if len(tail) < len(tokens) else []
  is_algebra = before and (before[0] == "variable" or _is_arithmetic(before[0]))
  if not tail or is_algebra or (before and tail[0] in "+*/^"):
    return
  for start in range(len(tail)):
    # What follows an operator is only a part, unless that was a dash or a bullet.
    if start == 0 or (start == 1 and tail[0] in "-*(") or _is_numeral(tail[start - 1]):
      found = _parsed(tail[start:]) if not start or tail[start] not in _BINDING else None
      if found and isinstance(found[0], tuple):
        yield found


def _result(tokens: Sequence[str]) -> tuple[Fraction, Fraction, bool] | None:
  """The value that `tokens` start with, its last digit's worth, and if it is a percentage."""
  head = list(itertools.takewhile(_is_arithmetic, tokens[:_MOST_TOKENS]))
  if tokens[len(head) :][:1] == ["variable"] or (head and head[-1] in "+*/^"):
    return None
  for end in range(len(head), 0, -1):
    is_percent = head[end - 1] == "%" and end == 2
    if found := _parsed(head[: end - is_percent]):
      places = len(head[end - 1 - is_percent].partition(".")[2].rstrip("0"))
      return found[1], Fraction(0 if isinstance(found[0], tuple) else 1, 10**places), is_percent
  return None


def _agrees(value: Fraction, stated: Fraction, digit: Fraction, is_percent: bool) -> bool:
  """A result may be rounded or cut off."""
  values = (value, 100 * value) if is_percent else (value,)
  return any(abs(x - stated) < digit or abs(x - stated) <= abs(x) / 10**6 for x in values)


def _is_numeral(token: str) -> bool:
  return token[-1] in "0123456789"


def _is_arithmetic(token: str) -> bool:
  return _is_numeral(token) or token in "+-*/^()%"


def _parsed(tokens: Sequence[str]) -> tuple[Tree, Fraction] | None:
  rest = [")", *reversed(tokens)]

  def operand() -> tuple[Tree, Fraction]:
    if (token := rest.pop()) in "+-":
      tree, value = expression(_BINDING["^"])
      if token == "+":
        return tree, value
      return ("-", Fraction(0), tree) if isinstance(tree, tuple) else -value, -value
    if token == "(":
      inner = expression(1)
      if rest.pop() != ")":
        raise ValueError
      return inner
    if not _is_numeral(token):
      raise ValueError
    value = exact(token.replace(",", "")) / (100 if rest[-1] == "%" and rest.pop() else 1)
    return value, value

  def expression(least: int) -> tuple[Tree, Fraction]:
    tree, value = operand()
    while _BINDING.get(sign := "*" if rest[-1] == "(" else rest[-1], 0) >= least:
      if rest[-1] != "(":
        rest.pop()
      right, other = expression(_BINDING[sign] + (sign != "^"))
      tree, value = (sign, tree, right), _applied(sign, value, other)
    return tree, value

  try:
    found = expression(1)
  except (ValueError, IndexError, ZeroDivisionError):
    return None
  return found if rest == [")"] else None


def _applied(sign: str, a: Fraction, b: Fraction) -> Fraction:
  if sign != "^":
    return _OPERATORS[sign](a, b)
  if (
    b.denominator > 1
    or abs(b) * max(a.numerator.bit_length(), a.denominator.bit_length()) > _MOST_BITS
  ):
    raise ValueError
  return a ** int(b)
