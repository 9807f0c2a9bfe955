"""Decides whether an exact expression is zero, at a precision that follows from its own numbers.

Terms can cancel to about twice as many digits as it takes to write them down. A fixed precision
therefore mistakes a large enough difference of near-equal terms for zero, and such a difference
would equal every gold answer. So the expression is measured first, and then evaluated with several
times as many digits as it spans. If that is too many, it has no value here and equals nothing.
"""

from typing import Any

import mpmath
import sympy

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
