"""Intervals, solved inequalities and their unions, as sets of real numbers."""

import dataclasses
import itertools
import re
from typing import Any

import sympy

from rl4reason.rewards.maths.expressions import read_expression
from rl4reason.rewards.maths.scalars import value_at
from rl4reason.rewards.maths.structure import Node, Unreadable

MIRRORED = {"<": ">", ">": "<", r"\le": r"\ge", r"\ge": r"\le", r"\ne": r"\ne", "=": "="}
_SYMPY_SIGNS = {r"\le": "<=", r"\ge": ">=", r"\ne": "!=", "=": "=="}
_OPERATIONS = {r"\cap": sympy.Intersection, r"\setminus": sympy.Complement}


@dataclasses.dataclass(frozen=True)
class Region:
  """A set of real numbers, with the variable in which it was stated."""

  variables: frozenset[Any]  # The one that an inequality is written in, if any.
  numbers: Any

  def pieces(self) -> list[tuple[Any, Any, bool, bool]]:
    """Returns (start, end, start is open, end is open) for each interval or single point."""
    pieces = []
    for part in self.numbers.args if self.numbers.is_Union else [self.numbers]:
      if isinstance(part, sympy.Interval):
        pieces.append((part.start, part.end, bool(part.left_open), bool(part.right_open)))
      elif part.is_FiniteSet or part is sympy.EmptySet:
        pieces += [(x, x, False, False) for x in part.args]
      else:
        raise Unreadable("not a union of intervals")
    return pieces


def needs_region(node: Node) -> bool:
  """Returns whether `node` can only be a set of numbers. (1, 2) may be a pair, so it is not."""
  if node.kind == "relation":
    return any(mark not in ("=", r"\in") for mark in node.marks) or needs_region(node.items[-1])
  return node.kind == "sets" or (node.kind == "list" and any(map(needs_region, node.items)))


def read_region(node: Node) -> Region:
  """Returns the set of numbers that `node` denotes, or raises `Unreadable`."""
  if node.kind == "tuple" and len(node.items) == len(node.marks) == 2:
    low, high = map(_value, node.items)
    interval = sympy.Interval(low, high, node.marks[0] != "[", node.marks[1] != "]")
    if interval is not sympy.EmptySet:
      return Region(frozenset(), interval)
  elif node.kind == "set":
    return Region(frozenset(), sympy.FiniteSet(*map(_value, node.items)))
  elif node.kind == "relation":
    return _solved(node)
  elif node.kind in ("sets", "list"):
    parts = [read_region(item) for item in node.items]
    variables = frozenset().union(*(part.variables for part in parts))
    if len(variables) <= 1:
      return Region(variables, _joined(node, [part.numbers for part in parts]))
  raise Unreadable("not a set of real numbers")


def _joined(node: Node, sets: list[Any]) -> Any:
  if node.kind == "list":
    # "x > 1, x < 3" asks for both; "x < 1, x > 3" can only mean either.
    both = sympy.Intersection(*sets)
    conditions = "or" not in node.marks and all(item.kind == "relation" for item in node.items)
    return both if conditions and both is not sympy.EmptySet else sympy.Union(*sets)
  result = sets[0]
  for mark, other in zip(node.marks, sets[1:], strict=True):
    result = _OPERATIONS.get(mark, sympy.Union)(result, other)
  return result


def _solved(node: Node) -> Region:
  """Returns the solutions of a relation whose variable stands alone or in an absolute value."""
  if node.marks == (r"\in",):
    return Region(frozenset([_value(node.items[0])]), read_region(node.items[1]).numbers)
  sides = [_side(side) for side in node.items]
  alone = [side for side in (sides if len(sides) == 2 else sides[1:2]) if side.is_Symbol]
  if not alone and len(sides) == 2 and any(isinstance(side, sympy.Abs) for side in sides):
    relation = sympy.Rel(sides[0], sides[1], _SYMPY_SIGNS.get(node.marks[0], node.marks[0]))
    if len(relation.free_symbols) == 1:
      return Region(frozenset(relation.free_symbols), relation.as_set())
  if not alone or len(sides) > 3 or r"\in" in node.marks:
    raise Unreadable("not solved for a variable")
  x, numbers = alone[0], sympy.Interval(-sympy.oo, sympy.oo)
  if len(sides) == 3 and set(node.marks) <= {"<", r"\le"}:  # sympy cannot intersect a < x, x < b.
    numbers = sympy.Interval(sides[0], sides[2], *(mark == "<" for mark in node.marks))
    return Region(frozenset([x]), numbers)
  for (left, right), mark in zip(itertools.pairwise(sides), node.marks, strict=True):
    bound, mark = (right, mark) if left == x else (left, MIRRORED[mark])
    if bound.has(x):
      raise Unreadable("not solved for a variable")
    below = sympy.Interval(-sympy.oo, bound, right_open=mark != r"\le")
    above = sympy.Interval(bound, sympy.oo, left_open=mark != r"\ge")
    others = {"=": sympy.FiniteSet(bound), r"\ne": below | above}
    numbers &= others.get(mark, below if mark in ("<", r"\le") else above)
  return Region(frozenset([x]), numbers)


def _side(node: Node) -> Any:
  """Reads one side of a relation, treating a function's value such as g(x) as a variable."""
  is_function = re.fullmatch(r"[fgh] ?\([a-z]\)", node.text)
  return sympy.Symbol(node.text, real=True) if is_function else _value(node)


def _value(node: Node) -> Any:
  if node.kind != "scalar":
    raise Unreadable("not a scalar")
  return value_at(read_expression(node.text), {})
