"""Evaluates and compares expressions with sympy. That may never end, so it runs in a worker."""

import functools
import random
from typing import Any

import sympy

from rl4reason.rewards.maths.expressions import Expression, read_expression
from rl4reason.rewards.maths.scalars import Undefined, value_at
from rl4reason.rewards.maths.structure import Unreadable

_POINTS, _MOST_NODES = 8, 60

Node = tuple[str, tuple["Node", ...]]


def warm_up(isolated: bool) -> None:
  """Runs the parser and the solver once, so that their start-up does not count against a call."""
  values(r"\frac{2\sqrt{x+1}-(3^{2})!}{\sin(y)\ln 2}+|z|")
  share_roots("x^{2}-1", "x-1")


def values(text: str) -> Any:
  """Returns an expression's variables and its [real, imaginary] values at fixed random points.

  The result is None if the text cannot be read. The points are positive, because school algebra
  assumes that roots and logarithms exist.
  """
  try:
    expression = read_expression(text)
    found = [
      complex(value_at(expression, _point(expression, n)).evalf(30, chop=1e-20))
      for n in range(_POINTS)
    ]
  except (Unreadable, Undefined, TypeError):
    return None
  return sorted(map(str, expression.variables)), [[x.real, x.imag] for x in found]


def share_roots(earlier: str, later: str) -> bool | None:
  """Returns whether the real roots of one expression include all those of the other.

  That holds after a case split or after squaring. The result is None if either has no real root or
  cannot be solved.
  """
  try:
    roots = [sympy.solve(_filled(read_expression(text))) for text in (earlier, later)]
    a, b = ({round(float(x), 9) for x in found if x.is_real} for found in roots)
  except (NotImplementedError, TypeError, AttributeError):
    return None
  return (a <= b or b <= a) if a and b else None


def similarity(first: str, second: str) -> float | None:
  """Returns 1 minus the tree edit distance per node, or None if a tree is unreadable or large."""
  try:
    a, b = (_tree(_filled(read_expression(text))) for text in (first, second))
  except Unreadable:
    return None
  sizes = _size((a,)), _size((b,))
  if max(sizes) > _MOST_NODES:
    return None

  @functools.cache
  def distance(f: tuple[Node, ...], g: tuple[Node, ...]) -> int:
    if not f or not g:
      return _size(f + g)
    (x, under_x), (y, under_y) = f[-1], g[-1]
    renamed = distance(f[:-1], g[:-1]) + distance(under_x, under_y) + (x != y)
    return min(distance(f[:-1] + under_x, g) + 1, distance(f, g[:-1] + under_y) + 1, renamed)

  return 1 - distance((a,), (b,)) / sum(sizes)


def _point(expression: Expression, number: int) -> dict[Any, Any]:
  return {
    x: sympy.Rational(random.Random(f"{x} {number}").randint(300, 4000), 997)
    for x in expression.variables
  }


def _filled(expression: Expression) -> Any:
  return expression.shape.xreplace(expression.fillers).doit()


def _tree(x: Any) -> Node:
  return (x.func.__name__, tuple(map(_tree, x.args))) if x.args else (str(x), ())


def _size(forest: tuple[Node, ...]) -> int:
  return sum(1 + _size(children) for _, children in forest)
