"""Converts a scalar's text to a sympy expression, with math-verify's LaTeX parser."""

import dataclasses
import functools
import re
from typing import Any

import sympy
from latex2sympy2_extended import latex2sympy

from rl4reason.rewards.maths.structure import MAX_DEPTH, Unreadable, closing
from rl4reason.rewards.numbers import exact

MAX_TERMS = 250

_GREEK = (
  "alpha|beta|gamma|delta|epsilon|zeta|eta|theta|iota|kappa|lambda|mu|nu|xi|pi|rho|sigma|tau|"
  "upsilon|phi|chi|psi|omega|Delta|Theta|Lambda|Xi|Pi|Sigma|Phi|Psi|Omega|hbar|ell"
)
_TOKEN = re.compile(
  r"(?P<start>\d*\.\d*?)(?:\\(?:overline|bar) ?(?:\{ ?(?P<period>\d+) ?\}|(?P<digit>\d))"
  r"|(?P<run>\d{1,12}?)(?P=run)+\d{0,12}?\.\.\.)"
  r"|(?P<number>\d+(?:\.\d*)?|\.\d+)(?:[eE](?P<exponent>[-+]?\d{1,4})(?!\d))? ?(?P<sign>[°%])?"
  rf"|(?P<name>\\(?:var)?(?:{_GREEK})(?![a-zA-Z])"
  rf"|\\(?:bar|hat|vec|overline) ?\{{[^{{}}]+\}}|[a-zA-Z])"
  r"(?P<index>'* ?(?:_\{[^{}]*\})?'*)"
  r"|\\[a-zA-Z]+"
)
_CONSTANTS = {"e": sympy.E, "i": sympy.I, r"\pi": sympy.pi}
_TAKES_ARGUMENTS = re.compile(r"\\(?:frac|binom)|\\sqrt ?(?:\[[^\]]*\])?|[_^]")
# The parser works these out itself, so it must see their real arguments.
_CALCULATED = re.compile(r"\\(?:gcd|lcm|int|lim|det|mod|pmod|bmod)")
_REPAIRS = [
  (re.compile(pattern), replacement)
  for pattern, replacement in (
    (r"\\dot ?\{?(\d)\}?(?:(\d*)\\dot ?\{?(\d)\}?)?", r"\\overline{\1\2\3}"),
    (r"(\d\.\d*)\((\d+)\)$", r"\1\\overline{\2}"),
    (r"(?<![a-zA-Z])\\?cis\b(.+)", r" e^{i(\1)}"),
    (r"\\(sin|cos|tan) ?\^\{-1\}", r"\\arc\1"),
    (r"\{([^{}]*)\\choose([^{}]*)\}", r"\\binom{\1}{\2}"),
    (r"\{([^{}]*)\\over(?![a-z])([^{}]*)\}", r"\\frac{\1}{\2}"),
    (r"^([^{}]*)\\choose([^{}]*)$", r"\\binom{\1}{\2}"),
    (r"^([^{}]*)\\over(?![a-z])([^{}]*)$", r"\\frac{\1}{\2}"),
  )
]
_MIXED = re.compile(
  r"(?<![\d.])(\d{1,99})(?: ?\\frac\{ ?(\d{1,99}) ?\}\{ ?(\d{1,99}) ?\}| (\d{1,99})/(\d{1,99}))"
)


@dataclasses.dataclass(frozen=True)
class Expression:
  """A parsed expression, whose numbers and letters stand apart from its unevaluated structure."""

  shape: Any  # Unevaluated.
  fillers: dict[Any, Any]  # Placeholder -> number, constant or variable.

  @property
  def variables(self) -> set[Any]:
    filled = (self.fillers.get(symbol, symbol) for symbol in self.shape.free_symbols)
    return {symbol for symbol in filled if symbol.is_Symbol}


@functools.lru_cache(maxsize=1024)
def read_expression(text: str) -> Expression:
  """Parses a scalar's normalised LaTeX without evaluating it, or raises `Unreadable`."""
  if len(_TOKEN.findall(text)) > MAX_TERMS:
    raise Unreadable(f"more than {MAX_TERMS} numbers, letters and commands")
  text = _braced(text.replace("~", " "))
  for pattern, replacement in _REPAIRS:
    text = pattern.sub(replacement, text)
  text = _MIXED.sub(_mixed_number, text)
  if _CALCULATED.search(text):
    return Expression(_shape(text), {})
  if re.search(r"\d +\d", text):
    raise Unreadable("two numbers side by side")
  fillers: dict[Any, Any] = {}

  def placeholder(token: re.Match[str]) -> str:
    is_function = token["name"] == "f" and text.startswith("(", token.end())
    if is_function or (value := _filler(token)) is None:
      return token[0]
    symbol = fillers.setdefault(value, sympy.Symbol(f"p{len(fillers)}"))
    return rf" \variable{{{symbol}}} "

  shape = _shape(_TOKEN.sub(placeholder, text))
  return Expression(shape, {symbol: value for value, symbol in fillers.items()})


@functools.lru_cache(maxsize=1024)
def _shape(latex: str) -> Any:
  depth = 0
  for bracket in re.findall(r"[][(){}]", latex):
    if (depth := depth + (1 if bracket in "[({" else -1)) > MAX_DEPTH:
      raise Unreadable(f"nested more than {MAX_DEPTH} deep")
  try:
    shape = latex2sympy(latex, normalization_config=None)
  except MemoryError:
    raise
  except Exception as error:  # The parser's own are plain Exceptions.
    raise Unreadable(str(error)) from None
  if not isinstance(shape, sympy.Expr) or shape.is_Matrix:
    raise Unreadable("not a scalar")
  return shape


def _filler(token: re.Match[str]) -> Any:
  if token["name"]:
    name = re.sub(r"[ {}]|(?<=\\)var", "", token["name"] + token["index"])
    return _CONSTANTS[name] if name in _CONSTANTS else sympy.Symbol(name, real=True)
  if token["start"]:
    period = token["period"] or token["digit"] or token["run"]
    places = len(token["start"].partition(".")[2])
    repeating = exact(period) / (10 ** len(period) - 1) / 10**places
    return sympy.Rational(exact("0" + token["start"]) + repeating)
  if token["number"]:
    value = sympy.Rational(exact(f"{token['number']}e{token['exponent'] or 0}"))
    return value * {"°": sympy.pi / 180, "%": sympy.Rational(1, 100)}.get(token["sign"], 1)
  return None


def _mixed_number(match: re.Match[str]) -> str:
  whole, top, bottom = filter(None, match.groups())
  return f"({whole}+{top}/{bottom})" if int(top) < int(bottom) else f"{whole}*({top}/{bottom})"


def _braced(text: str) -> str:
  r"""Puts braces around arguments that lack them: \frac12, \sqrt(5), x^-1, 2^10."""
  for command in reversed(list(_TAKES_ARGUMENTS.finditer(text))):
    takes_two = command[0] in (r"\frac", r"\binom")
    single = (
      r"\d|\\[a-zA-Z]+|[a-zA-Z]" if takes_two else r"-?(?:\d+(?:\.\d+)?|\\[a-zA-Z]+|[a-zA-Z])"
    )
    head, rest = text[: command.end()], text[command.end() :]
    for _ in range(1 + takes_two):
      rest = rest.lstrip()
      if rest.startswith(("{", "(")) and (end := closing(rest, 0)):
        argument, rest = rest[1 : end.start()], rest[end.end() :]
      elif found := re.match(r"\\frac\{[^{}]*\}\{[^{}]*\}|\\sqrt\{[^{}]*\}|" + single, rest):
        argument, rest = found[0], rest[found.end() :]
      else:
        raise Unreadable(f"{command[0]} lacks an argument")
      head += f"{{{argument}}}"
    text = head + rest
  return text
