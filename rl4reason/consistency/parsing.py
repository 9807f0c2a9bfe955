"""Splits a sentence into tokens, and parses them into an exact value and a tree of operations."""

import operator
import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Literal, NamedTuple

from rl4reason.rewards.numbers import exact

NUMERAL = r"(?:[0-9]{1,3}(?:,[0-9]{3}){1,9}(?![0-9])|[0-9]{1,30})(?:\.[0-9]{1,30})?|\.[0-9]{1,30}"

# "other" is mathematics that is not arithmetic, such as a root, a factorial or a time of day.
Kind = Literal["number", "operator", "equals", "name", "word", "break", "other"]

_FRACTION = re.compile(r"\\[dt]?frac\s?(?:\{([^{}]{1,200})\}|(\d))\s?(?:\{([^{}]{1,200})\}|(\d))")
_TEXT = re.compile(r"\\(?:text\w{0,2}|math\w\w|mbox) ?\{([^{}]{0,200})\}")
_REWRITES = [
  (re.compile(pattern), replacement)
  for pattern, replacement in (
    (r"\{,\}|,\\!\s?|(?<=\d)\\,(?=\d{3})", ","),
    (r"(?<![\d.])(\d{1,9}) ?\\[dt]?frac\{(\d{1,6})\}\{(\d{1,6})\}", r"(\1+\2/\3)"),
    (r"(?<![\d./])(\d{1,9}) (?:and )?(\d{1,3}/\d{1,3})(?!\d)", r"(\1+\2)"),
    (r"\\(?:times|cdot)\b|[\u00d7\u00b7\u22c5]|\b(?:multiplied by|times)(?= \$?\d)", " * "),
    (r"\\div\b|\u00f7|\bdivided by\b", " / "),
    (r"\bplus\b", " + "),
    (r"\bminus\b", " - "),
    (r"[\u2212\u2013]", "-"),
    (r"(?<=\d) ?percent\b", "%"),
    (r"\\approx\b", "\u2248"),
    (r"\bequals\b", "="),
    (r"\\[\])]\s{0,9}\\[\[(]|\$\$|\\\\|\\q?quad\b|\\(?:begin|end)\{\w{1,20}\*?\}", " ; "),
    (r"(?<=[\d)]) ?\*\* ?(?=\d)", "^"),
    (r"\*\*|\\[,;:!()[\]]|\\(?:left|right|boxed)\b|\\?[$\u00a3\u20ac&]|\\(?=[% ])", ""),
    (r"(?<=[\d%)]) [xX] (?=[\d(.])|(?<=\d)[xX](?=\d)|(?<=[a-z]{2}) [xX] (?=[\d(.])", " * "),
    (r"(?<=[%)]) {1,3}of {1,3}(?:the )?(?=[\d(])", " * "),
    (r"(?<![\d.])(?<!= )(\d{1,9}/\d{1,9}) of (?:the )?(?=[\d(])", r"(\1) * "),
    (r"(?<=[\w%]) {0,3}/ {0,3}(?=[^\W\d_]{3}|hr\b)", " per "),
    (r" \((?:[^\W\d_]{2,30}[ ,'\u2019]{0,3}){1,8}\)(?= ?[-+*/=])", " "),  # A remark on a term.
  )
]
_TOKEN = re.compile(
  rf"(?P<other>\d{{1,9}}(?::\d{{1,9}})+|0\d+|\.\.\.|\.?\\[a-zA-Z]+|[<>!]=|=>)|(?P<number>{NUMERAL})"
  r"|(?P<name>[a-zA-Z](?:_\{?\w{1,20}\}?|\d{1,2}(?![\d.]))?(?![^\W\d]|['\u2019-][^\W\d]{2}|['\u2019]\w))"
  r"|(?P<word>[^\W\d_]+(?:['\u2019-][^\W\d_]+)*)"
  r"|(?P<operator>[-+*/^%(){}\[\]])|(?P<equals>[=\u2248])|(?P<break>[,;:.?\"\u201c\u201d])|\S"
)
_BRACKETS = {"{": "(", "[": "(", "}": ")", "]": ")"}
_ABBREVIATED_UNIT = re.compile(r"[kcm]?[gml]s?|mph|oz|lbs?|ft|mins?|hrs?|secs?", re.IGNORECASE)


class Token(NamedTuple):
  """One number, operator, name or word of a sentence."""

  kind: Kind
  text: str
  is_spaced: bool  # Whether a space, or the start of the sentence, comes before it.


def tokens_in(sentence: str) -> list[Token]:
  """Returns the tokens of a sentence, with LaTeX and spelt-out operators as plain arithmetic."""
  text = _TEXT.sub(r" \1 ", sentence)
  for pattern, replacement in _REWRITES[:2]:
    text = pattern.sub(replacement, text)
  for _ in range(4):
    text = _FRACTION.sub(r"((\1\2)/(\3\4))", text)
  for pattern, replacement in _REWRITES[2:]:
    text = pattern.sub(replacement, text)

  tokens: list[Token] = []
  for match in _TOKEN.finditer(text):
    is_spaced = not text[max(0, match.start() - 1) : match.start()].strip()
    follows_number = bool(tokens) and (tokens[-1].kind == "number" or tokens[-1].text == ")")
    kind = _kind(match, is_spaced=is_spaced, follows_number=follows_number)
    tokens.append(Token(kind, _BRACKETS.get(match[0], match[0]), is_spaced))
  return tokens


def _kind(match: re.Match[str], *, is_spaced: bool, follows_number: bool) -> Kind:
  """Tells "a", "I" and the unit in "5 m" from names, and the product "2ab" from "2kg"."""
  kind: Kind = match.lastgroup or "other"  # type: ignore[assignment]
  after = match.string[match.end() : match.end() + 4]
  if kind == "name" and match[0] in "aAI" and re.match(r" (?:[a-z]{2}|\d)", after):
    return "word"
  if kind == "name" and match[0] in "gmL" and follows_number and is_spaced:
    return "word"
  if kind == "word" and follows_number and not is_spaced:
    return "word" if _ABBREVIATED_UNIT.fullmatch(match[0]) else "other"
  return kind


_MOST_BITS = 2000
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_BINDING = {"+": 1, "-": 1, "*": 2, "/": 2, "^": 3}
_CLOSE = Token("operator", ")", False)

Tree = Fraction | tuple[str, "Tree", "Tree"]


class Parsed(NamedTuple):
  """An expression's operations, and its exact value."""

  tree: Tree
  value: Fraction


def parse(tokens: Sequence[Token], names: Mapping[str, Fraction]) -> Parsed | None:
  """Returns the expression that the tokens make up, or None if they are not exactly one."""
  rest = [_CLOSE, *reversed(tokens)]

  def operand() -> Parsed:
    token = rest.pop()
    if token.text in ("+", "-"):
      tree, value = found = expression(_BINDING["^"])
      if token.text == "+":
        return found
      return Parsed(("-", Fraction(0), tree) if isinstance(tree, tuple) else -value, -value)
    if token.text == "(":
      inner = expression(1)
      if rest.pop().text != ")":
        raise ValueError
      return inner
    value = exact(token.text.replace(",", "")) if token.kind == "number" else names[token.text]
    if rest[-1].text == "%":
      rest.pop()
      value /= 100
    return Parsed(value, value)

  def expression(least: int) -> Parsed:
    tree, value = operand()
    while True:
      is_implicit = rest[-1].text == "(" or (rest[-1].kind == "name" and not rest[-1].is_spaced)
      sign = "*" if is_implicit else rest[-1].text
      if _BINDING.get(sign, 0) < least:
        return Parsed(tree, value)
      if not is_implicit:
        rest.pop()
      right = expression(_BINDING[sign] + (sign != "^"))
      tree, value = (sign, tree, right.tree), _apply(sign, value, right.value)

  try:
    found = expression(1)
  except (ValueError, LookupError, ZeroDivisionError):
    return None
  return found if len(rest) == 1 else None


def leaves(tree: Tree) -> list[Fraction]:
  """Returns the numbers that a tree starts from, in order."""
  return [*leaves(tree[1]), *leaves(tree[2])] if isinstance(tree, tuple) else [tree]


def partial_results(tree: Tree) -> list[Fraction]:
  """Returns the value of every node of a tree, with the whole tree's last."""
  if not isinstance(tree, tuple):
    return [tree]
  left, right = partial_results(tree[1]), partial_results(tree[2])
  return [*left, *right, _apply(tree[0], left[-1], right[-1])]


def _apply(sign: str, a: Fraction, b: Fraction) -> Fraction:
  bits = max(a.numerator.bit_length(), a.denominator.bit_length())
  if bits > _MOST_BITS or (sign == "^" and (b.denominator > 1 or abs(b) * bits > _MOST_BITS)):
    raise ValueError
  return a ** int(b) if sign == "^" else _OPERATORS[sign](a, b)
