"""Evaluates expressions exactly, and compares them without rounding.

Terms can cancel to about twice as many digits as it takes to write them down. A fixed precision
therefore mistakes a large enough difference of near-equal terms for zero, and such a difference
would equal every gold answer. So the expression is measured first, and then evaluated with several
times as many digits as it spans. If that is too many, it has no value here and equals nothing.
"""

import random
from collections.abc import Iterator
from typing import Any

import mpmath
import sympy

from rl4reason.rewards.maths.expressions import Expression

MAX_BITS = 2**17
_FEWEST_BITS = 400
_BITS_PER_BIT_SPANNED = 6
_FUNCTIONS = {"Abs": mpmath.fabs, "ceiling": mpmath.ceil, "conjugate": mpmath.conj} | {
  name: getattr(mpmath, name)
  for names in (
    "sin cos tan cot sec csc asin acos atan acot asec acsc asinh acosh atanh",
    "log floor gamma factorial binomial re im arg",
  )
  for name in names.split()
}
_OPERATIONS = {"Add": mpmath.fsum, "Mul": mpmath.fprod, "Max": max, "Min": min}

_MOST_BITS = 400_000
_LARGEST_FACTORIAL = 20_000
_POINTS = 12
_WHOLE_NUMBERS = ("n", "k", "m", "N")  # By custom; (-1)^n needs it.

Point = dict[Any, Any]


def numeric_value(expression: Any) -> Any:
  """Returns a sympy number as an mpmath number, or None if it cannot be evaluated reliably.

  The result is exactly 0 only if the terms cancel to far more digits than they span.
  """
  # tanh(1000) is within 1e-868 of 1, which shows only once it is written with exponentials.
  if expression.has(sympy.functions.elementary.hyperbolic.HyperbolicFunction):
    expression = expression.rewrite([sympy.sinh, sympy.cosh, sympy.tanh, sympy.coth], sympy.exp)
  bits, spanned = 0, sum(map(_written_bits, expression.atoms(sympy.Rational)))
  value = None
  while (needed := _FEWEST_BITS + _BITS_PER_BIT_SPANNED * spanned) > bits:
    if needed > MAX_BITS:
      return None
    bits, values = needed + _FEWEST_BITS, dict[Any, Any]()
    try:
      with mpmath.workprec(bits):
        value = _evaluate(expression, values)
    except (ArithmeticError, TypeError, ValueError):
      return None
    spanned = sum(_written_bits(x) if x.is_Rational else _scale(y) for x, y in values.items())
  return value


def _evaluate(node: Any, values: dict[Any, Any]) -> Any:
  """Evaluates `node` at the working precision, and notes each subexpression in `values`."""
  if node in values:
    return values[node]
  args, name = [_evaluate(arg, values) for arg in node.args], type(node).__name__
  if node.is_Rational:
    value = mpmath.mpf(node.p) / node.q
  elif node is sympy.I:
    value = mpmath.j
  elif node.is_NumberSymbol:
    value = mpmath.mpf(node.evalf(mpmath.mp.dps + 5))
  elif name in _OPERATIONS:
    value = _OPERATIONS[name](args)
  elif name in ("Pow", "exp"):
    value = mpmath.exp(*args) if name == "exp" else mpmath.power(*args)
  elif name in _FUNCTIONS:
    value = _FUNCTIONS[name](*args)
  else:
    raise TypeError(f"{name} has no numeric value")
  if not mpmath.isfinite(value):
    raise OverflowError
  if name == "Add" or name in _FUNCTIONS:
    value = _without_rounding_noise(value, max(map(abs, args)) if name == "Add" else 1)
  values[node] = value
  return value


def _without_rounding_noise(value: Any, scale: Any) -> Any:
  """Sets to zero each part of `value` that lies in the last third of the digits of `scale`."""
  noise = mpmath.ldexp(scale, -2 * mpmath.mp.prec // 3)
  real, imaginary = (x if abs(x) > noise else mpmath.mpf(0) for x in (value.real, value.imag))
  return mpmath.mpc(real, imaginary) if imaginary else real


def _written_bits(number: Any) -> int:
  return abs(number.p).bit_length() + number.q.bit_length()


def _scale(value: Any) -> int:
  """Returns how many binary orders of magnitude lie between `value` and 1."""
  return abs(mpmath.mag(value)) if value else 0


class Undefined(ArithmeticError):
  """The expression has no value at this point."""


def points(*expressions: Expression) -> Iterator[Point]:
  """Values for the variables: small and large, and in the later points negative too."""
  variables = sorted(set().union(*(x.variables for x in expressions)), key=str)
  rng = random.Random(0)
  for index in range(_POINTS if variables else 1):
    point = {}
    for variable in variables:
      top = (1, 4, 30)[index % 3]
      whole = str(variable) in _WHOLE_NUMBERS
      value = rng.randint(2, 6 + top) if whole else sympy.Rational(rng.randint(1, 997 * top), 997)
      negative = index >= _POINTS // 2 and not whole and rng.random() < 0.7
      point[variable] = sympy.S(-value if negative else value)
    yield point


def value_at(expression: Expression, point: Point) -> Any:
  """Returns the exact value at a point. Huge powers and factorials become symbols instead."""
  real_only = any(value < 0 for value in point.values())

  def value(x: Any) -> Any:
    if x.is_Symbol:
      filled = expression.fillers.get(x, x)
      return point.get(filled, filled)
    if x.is_Float:
      return sympy.Rational(str(x))
    if isinstance(x, sympy.Sum | sympy.Product | sympy.Integral | sympy.Limit | sympy.Derivative):
      bound = {s: sympy.Dummy() for s in getattr(x, "variables", ()) if s in expression.fillers}
      return x.xreplace(expression.fillers | bound).doit().subs(point)
    if not x.args:
      return x
    args = [value(arg) for arg in x.args]
    if (x.is_Pow or isinstance(x, sympy.exp)) and _is_vast(args[-1]):
      return _named("power", *args)
    is_root = x.is_Pow and not args[1].is_integer
    # sqrt(ab) and sqrt(a) sqrt(b) count as the same, as they agree wherever both are real.
    if real_only and (is_root or isinstance(x, sympy.log)) and args[0].is_negative:
      raise Undefined
    return _power(*args) if x.is_Pow else _apply(x.func, args)

  try:
    result = sympy.S(value(expression.shape)).doit(deep=False)
  except (TypeError, ValueError, ZeroDivisionError):  # Such as the larger of 1 and i.
    raise Undefined from None
  if result.has(sympy.nan, sympy.zoo):
    raise Undefined
  return result


def same_value(a: Any, b: Any, tolerance: float = 0) -> bool:
  """Returns whether `a` equals `b`, or is within a share `tolerance` of it.

  Values that `numeric_value` cannot evaluate reliably are unequal, unless they are written alike.
  """
  if a == b:
    return True
  if a.has(sympy.oo, -sympy.oo) or b.has(sympy.oo, -sympy.oo):
    return False
  difference = a - b
  if difference.free_symbols or difference.atoms(sympy.core.function.AppliedUndef):
    return sympy.expand(difference) == 0
  if difference.is_Rational and b.is_Rational:
    return bool(abs(difference) <= sympy.Rational(str(tolerance)) * abs(b))
  if (gap := numeric_value(difference)) is None:
    return False
  size = numeric_value(b) if tolerance else None
  return bool(abs(gap) <= tolerance * abs(size or 0))


def _is_vast(exponent: Any) -> bool:
  """Returns whether an irrational exponent is too large to use. `_power` checks rational ones."""
  irrational = exponent.is_number and exponent.is_finite and not exponent.is_Rational
  return bool(irrational and abs(exponent.evalf(5)) > _MOST_BITS)


def _power(base: Any, exponent: Any) -> Any:
  if exponent.is_Rational and base not in (0, 1, -1, sympy.I):
    bits = max([1, *(max(abs(x.p), x.q).bit_length() for x in base.atoms(sympy.Rational))])
    if abs(exponent) * bits > _MOST_BITS:
      if base.is_Integer and bits < 256 and (perfect := sympy.perfect_power(base)):
        base, exponent = sympy.S(perfect[0]), exponent * perfect[1]
      return _named("power", base, exponent)
    if base.is_negative and exponent.q % 2:  # An odd root of a negative number is the real one.
      return (-1) ** (exponent.p % 2) * (-base) ** exponent
  return base**exponent


def _apply(function: Any, args: list[Any]) -> Any:
  grows = function in (sympy.factorial, sympy.gamma, sympy.binomial)
  if grows and args[-1].is_Rational and abs(args[-1]) > _LARGEST_FACTORIAL:
    return _named(function.__name__, *args)
  return args[0] if function is sympy.UnevaluatedExpr else function(*args)


def _named(name: str, *args: Any) -> Any:
  # In hexadecimal, since Python refuses to print long decimal numbers.
  parts = [f"{x.p:x}/{x.q:x}" if x.is_Rational else str(hash(x)) for x in args]
  return sympy.Symbol(f"{name}({','.join(parts)})")
