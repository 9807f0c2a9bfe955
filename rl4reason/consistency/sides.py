"""Finds where the arithmetic on each side of an equals sign starts and ends, within prose."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rl4reason.consistency.parsing import Token

_MOST_TOKENS, _MOST_UNIT_WORDS = 200, 5
_JOINING = re.compile(
  r"(?i)and|or|but|so|then|is|are|was|were|has|have|had|which|since|because|gives?|gets?|we|thus"
)
# After these, arithmetic is only a part of what is equated, as in "half of 10 + 2 = 7".
_OPERATING = re.compile(
  r"(?i)(?:half|halves|\w*(?:third|quarter|fourth|fifth|tenth)s?|twice|doubled?|triple|times|than"
  r"|average|mean|root|square|cube|percent|fraction|reciprocal|sin|cos|tan|log|ln|sqrt|gcd|lcm"
  r"|negative|floor|ceiling|add|adding|subtract|subtracting|multiply|multiplying|divide|dividing)"
)
# Between two numbers, these make one quantity of both, as in "3 boxes of 4".
_LINKING = re.compile(r"(?i)of|per|at|for|and|by|with|from|to|in|each|over")


class Side(NamedTuple):
  """The arithmetic on one side of an equals sign."""

  tokens: list[Token]  # The numbers, names and operators, without their units.
  units: list[str]
  is_certain: bool  # Whether nothing around it could be a part of the same expression.
  is_whole_part: bool  # Whether it is all that stands between two equals signs.

  def readings(self) -> Iterator[list[Token]]:
    """Yields the tokens, and then other ways in which the writer may have meant them."""
    tokens = self.tokens
    yield tokens
    if tokens and tokens[0].text in "-*+":  # A dash or a bullet.
      yield tokens[1:]
    gaps = [
      n
      for n in range(1, len(tokens))
      if _ends_value(tokens[n - 1]) and tokens[n].is_spaced and _starts_value(tokens[n])
    ]
    if gaps:  # Two values side by side, as in "step 2 5 * 3", may be separate.
      yield tokens[gaps[-1] :]
      yield tokens[: gaps[0]]
    # In "6 / 1/2", the fraction that is written without spaces comes first.
    for n in range(2, len(tokens) - 2):
      is_tight = tokens[n + 1].text == "/" and not tokens[n + 1].is_spaced
      if tokens[n - 1].text == "/" and is_tight:
        opening, closing = Token("operator", "(", False), Token("operator", ")", False)
        yield [*tokens[:n], opening, *tokens[n : n + 3], closing, *tokens[n + 3 :]]
        return


def side_before(part: Sequence[Token]) -> Side:
  """Returns the arithmetic with which the tokens before an equals sign end."""
  part = part[-2 * _MOST_TOKENS :]
  units = _units_in(part)
  start = len(part)
  while start and (_is_arithmetic(part[start - 1]) or start - 1 in units):
    start -= 1
  tokens = [x for n, x in enumerate(part) if n >= start and n not in units]
  if len(tokens) > _MOST_TOKENS:
    return Side([], [], False, False)
  while _depth(tokens) > 0 and tokens[0].text == "(":
    tokens = tokens[1:]
  is_certain = _stands_apart(part[:start], tokens) and not _has_adjacent_values(tokens)
  return Side(tokens, _unit_texts(part, units, range(start, len(part))), is_certain, start == 0)


def side_after(part: Sequence[Token]) -> Side:
  """Returns the arithmetic with which the tokens after an equals sign begin."""
  part = part[: 2 * _MOST_TOKENS]
  units, end, depth = _units_in(part), 0, 0
  while end < len(part) and (_is_arithmetic(part[end]) or end in units):
    depth += _depth(part[end : end + 1])
    if depth < 0:
      break
    end += 1
  tokens = [x for n, x in enumerate(part[:end]) if n not in units]
  if len(tokens) > _MOST_TOKENS:
    return Side([], [], False, False)
  while tokens and tokens[-1].text == "(":
    tokens = tokens[:-1]
  words = _leading_words(part[end:])
  following = part[end + len(words) : end + len(words) + 1]
  goes_on = any(map(_may_be_a_factor, following)) and (
    len(words) < 2 or (len(words) < 4 and _LINKING.fullmatch(words[-1]))
  )
  is_certain = not (goes_on and words != ["and"]) and not _has_adjacent_values(tokens)
  found = _unit_texts(part, units, range(end)) + [" ".join(words[:3])] * bool(words)
  return Side(tokens, found, is_certain, end == len(part))


def _stands_apart(before: Sequence[Token], tokens: Sequence[Token]) -> bool:
  """Returns whether what comes before some arithmetic is plainly not a part of it."""
  if not before or before[-1].kind == "break":
    is_in_a_number = len(before) > 1 and before[-2].kind == "number"
    return not (is_in_a_number and tokens and not tokens[0].is_spaced)
  if before[-1].kind != "word" or not tokens or not tokens[0].is_spaced:
    return False
  is_negative = tokens[0].text == "-" and len(tokens) > 1 and not tokens[1].is_spaced
  if tokens[0].text in "+-*/^" and not is_negative:
    return False
  words = _leading_words(before[::-1])
  if any(map(_OPERATING.fullmatch, words[:3])):
    return False
  earlier = before[: len(before) - len(words)][-1:]
  if not earlier or earlier[0].kind == "break" or _JOINING.fullmatch(words[0]):
    return True
  if earlier[0].text in "+*/^" or (earlier[0].text == "-" and len(before) > len(words) + 1):
    return False
  words = [word for word in words if word not in ("the", "a", "an")]
  is_linked = len(words) < 2 or (len(words) < 4 and _LINKING.fullmatch(words[0]))
  return not (is_linked and _ends_value(earlier[0]))


def _units_in(part: Sequence[Token]) -> set[int]:
  """Returns the places of the words between a value and the next operator, as in "3 eggs * 2"."""
  places = set[int]()
  for n, token in enumerate(part):
    if not _ends_value(token) or token.kind == "name":
      continue
    words = _leading_words(part[n + 1 : n + 2 + _MOST_UNIT_WORDS])
    end = n + 1 + len(words)
    is_followed = end == len(part) or part[end].text in "+-*/)"
    if is_followed and len(words) <= _MOST_UNIT_WORDS and not any(map(_JOINING.fullmatch, words)):
      places.update(range(n + 1, end))
  return places


def _unit_texts(part: Sequence[Token], units: set[int], within: range) -> list[str]:
  starts = [n for n in within if n in units and n - 1 not in units]
  return [" ".join(_leading_words(part[n:])) for n in starts]


def _leading_words(tokens: Sequence[Token]) -> list[str]:
  count = next((n for n, token in enumerate(tokens) if token.kind != "word"), len(tokens))
  return [token.text for token in tokens[:count]]


def _has_adjacent_values(tokens: Sequence[Token]) -> bool:
  """Returns whether two values have no operator between them, as in "12 (3 * 4)" or "f(2)"."""
  return any(
    _ends_value(a) and _starts_value(b) and (b.is_spaced or a.kind == "name")
    for a, b in itertools.pairwise(tokens)
  )


def _may_be_a_factor(token: Token) -> bool:
  """Returns whether a token could go on from the value before it, as "\\pi" or "!" does."""
  is_attached = not token.is_spaced or len(token.text) > 1 or token.text in "\u03c0\u221a"
  return token.kind == "number" or (token.kind == "other" and is_attached)


def _depth(tokens: Sequence[Token]) -> int:
  return sum({"(": 1, ")": -1}.get(token.text, 0) for token in tokens)


def _is_arithmetic(token: Token) -> bool:
  return token.kind in ("number", "operator", "name")


def _starts_value(token: Token) -> bool:
  return token.kind in ("number", "name") or token.text == "("


def _ends_value(token: Token) -> bool:
  return token.kind in ("number", "name") or token.text in ("%", ")")
