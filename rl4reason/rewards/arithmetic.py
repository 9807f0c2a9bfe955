"""Exact arithmetic on + - * / and brackets. It is parsed, never `eval`ed, and never recurses."""

import operator
import re
from decimal import Decimal
from fractions import Fraction

MAX_CHARACTERS = 10_000
_TOKEN = re.compile(r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+|\S")
_BINARY = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_BINDING = {"(": 0, "+": 1, "-": 1, "*": 2, "/": 2, "negate": 3}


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
