"""Parses tokens into an exact value and a tree of operations. Nothing is run."""

import operator
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from rl4reason.consistency.tokens import Token
from rl4reason.rewards.arithmetic import exact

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
