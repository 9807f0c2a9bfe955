"""Decides whether two mathematical answers are the same."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy

from rl4reason.rewards.maths import words
from rl4reason.rewards.maths.expressions import read_expression
from rl4reason.rewards.maths.regions import MIRRORED, needs_region, read_region
from rl4reason.rewards.maths.scalars import Undefined, points, same_value, value_at
from rl4reason.rewards.maths.structure import Node, Unreadable, parse
from rl4reason.rewards.maths.units import Unit, split_unit

_VARIABLE = r"(?:\\angle ?)?(?:\\[a-zA-Z]+|[a-zA-Z ~]+)(?: ?_ ?(?:\w|\{[^{}]*\}))?'*"
_NAME = re.compile(rf"{_VARIABLE}(?:(?:\^\{{-1\}})?\([^()]*\))?|\((?:{_VARIABLE},? ?)++\)")
# A length, or a ratio of named quantities: |PQ|, S_1:S_2 or \frac{AD}{DB}.
_TERM = r"(?:[A-Z]{1,3}|[a-w])(?:_\{?[^{}]+\}?)?"
_QUANTITY = re.compile(
  rf"\|(?:[A-Z]{{2}}|[a-w])\||{_TERM}(?:[:/]{_TERM})+|\\frac\{{\|?{_TERM}\|?\}}\{{\|?{_TERM}\|?\}}"
)
_INDEX = re.compile(r"\\(?:sum|prod) ?_\{ ?([a-z]) ?=")
_FEWEST_POINTS = 2


def equivalent(answer: str, gold: str, tolerance: float = 0) -> bool:
  """Returns whether two normalised answers mean the same. Unreadable text equals only itself."""
  answer, gold = _with_imaginary_i(answer, gold), _with_imaginary_i(gold, answer)
  try:
    return _Comparison(tolerance).same(parse(answer), parse(gold))
  except Unreadable:
    return words.bare(answer) == words.bare(gold)


def warm_up(isolated: bool) -> None:
  """Runs the parser once, so that loading its grammar does not count against an answer's time."""
  equivalent(r"\frac{2\sqrt{x+1}-(3^{2})!}{\sin(y)\ln 2}+|z|", r"-2\pi(x-1)^{n-1}/\binom{4}{2}")
  equivalent(r"(1,\infty)\cup[-2,\sqrt{2}]", r"x>\log_{2}3")


@dataclasses.dataclass(frozen=True)
class _Comparison:
  """Compares parsed answers. In every method, `a` is the response's and `b` is the gold one."""

  tolerance: float

  def same(self, a: Node, b: Node) -> bool:
    if a.kind == b.kind != "tuple" and words.bare(a.text) == words.bare(b.text):
      return bool(a.text)
    if "either" in (a.kind, b.kind):
      # "(A) 12" is not "(B) 12", so two choices are compared by their letters.
      first = 1 if a.kind == b.kind and a.items[0].text in set("ABCDEFGHIJ") else None
      readings = (x.items[:first] if x.kind == "either" else [x] for x in (a, b))
      return any(itertools.starmap(self.same, itertools.product(*readings)))
    if (verdict := words.same_words(a.text, b.text)) is not None:
      return verdict
    if needs_region(a) or needs_region(b):
      # sympy raises the last three for ends that are not real, and for what it cannot solve.
      with contextlib.suppress(Unreadable, Undefined, TypeError, ValueError, NotImplementedError):
        if self._same_region(a, b):
          return True
    if "relation" in (a.kind, b.kind) and "list" not in (a.kind, b.kind):
      return self._same_statement(a, b)
    if a.kind == b.kind == "scalar":
      return self._same_quantity(a.text, b.text)
    if "ratio" in (a.kind, b.kind):
      return self._same_ratio(a, b)
    return self._same_collection(a, b)

  def _same_collection(self, a: Node, b: Node) -> bool:
    if a.kind == b.kind == "matrix":  # So a row is not a column.
      return self._in_order(a.items, b.items)
    if a.kind == b.kind == "sets":
      return {*a.marks, *b.marks} == {r"\cup"} and _paired(a.items, b.items, self.same)
    a, b = (_without_name(_as_tuple(x), other) for x, other in ((a, b), (b, a)))
    kinds = {a.kind, b.kind}
    if kinds == {"tuple"}:
      # Round and square brackets tell intervals apart, and those have two ends.
      brackets = len(b.items) != 2 or not (a.marks and b.marks) or _square(a) == _square(b)
      return brackets and self._in_order(a.items, b.items)
    if kinds == {"tuple", "list"}:
      listed, bracketed = (a, b) if a.kind == "list" else (b, a)
      if "or" in listed.marks or (len(bracketed.items) == 2 and any(_square(bracketed))):
        return False
      return self._in_order(_by_name(a), _by_name(b))
    if not kinds & {"list", "set"}:
      return False
    left, right = (x.items if x.kind in ("list", "set") else (x,) for x in (a, b))
    if (len(_names(a)) > 1) != (len(_names(b)) > 1) and len(left) > 1:  # x=1, y=2 against 1, 2.
      return self._in_order(_by_name(a), _by_name(b))
    if "set" in kinds:
      found = [[self.same(x, y) for y in right] for x in left]
      covered = all(any(row[j] for row in found) for j in range(len(right)))
      return covered and all(map(any, found))
    return _paired(left, right, self.same)

  def _in_order(self, a: Sequence[Node], b: Sequence[Node]) -> bool:
    return len(a) == len(b) and all(map(self.same, a, b))

  def _same_region(self, a: Node, b: Node) -> bool:
    left, right = read_region(a), read_region(b)

    def same_piece(p: tuple[Any, ...], q: tuple[Any, ...]) -> bool:
      return p[2:] == q[2:] and self._same_value(p[0], q[0]) and self._same_value(p[1], q[1])

    one_variable = len(left.variables | right.variables) <= 1
    return one_variable and _paired(left.pieces(), right.pieces(), same_piece)

  def _same_statement(self, a: Node, b: Node) -> bool:
    """Compares answers of which one or both are relations.

    "x = 5" may stand for 5, and so may a response's "2 + 3 = 5".
    """
    if b.kind != "relation":
      if not _is_equation(a):
        return False
      steps = [side for side in a.items[:-1] if not _is_label(side.text)]
      return all(self.same(side, b) for side in [a.items[-1], *steps])
    if a.kind != "relation":
      is_quantity = _is_equation(b) and _QUANTITY.fullmatch(words.bare(b.items[0].text))
      return bool(_name(b) or is_quantity) and self.same(a, b.items[-1])
    names = {_name(a), _name(b)}
    if all(names) and (len(names) == 1 or names == {"y", "f(x)"}):
      return self.same(a.items[-1], b.items[-1])
    return _paired(list(_links(a)), list(_links(b)), self._same_link)

  def _same_link(self, a: tuple[str, str], b: tuple[str, str]) -> bool:
    """Compares two relations "f < 0" or "f = 0", which agree if one is a multiple of the other."""
    (mark, f), (other_mark, g) = a, b
    if mark != other_mark:
      return False
    pairs = [(x, y) for x, y in self._values(f, g) if x != 0 or y != 0]
    if len(pairs) < _FEWEST_POINTS or not all(map(self._can_scale, pairs[0])):
      return False
    x0, y0 = pairs[0]
    if mark in ("<", r"\le") and not (x0 * y0).is_positive:
      return False
    if all(self._same_value(x * y0, y * x0) for x, y in pairs[1:]):
      return True
    return mark == "=" and _same_without_denominators(f, g)

  def _can_scale(self, value: Any) -> bool:
    """Returns False for zero and infinity, which would make any two sides look proportional."""
    return not value.has(sympy.oo, -sympy.oo) and not self._same_value(value, 0)

  def _same_ratio(self, a: Node, b: Node) -> bool:
    if not {a.kind, b.kind} <= {"ratio", "scalar"}:
      return False
    f, g = ([x.text for x in node.items] or [node.text, "1"] for node in (a, b))
    if len(f) != len(g) or (a.kind != b.kind and not re.search(r"/|\\frac", a.text + b.text)):
      return False
    for terms in (f, g):
      values = [x for term in terms for x, _ in self._values(term, term)]
      if any(x.is_infinite for x in values) or not any(map(self._can_scale, values)):
        return False
    crossed = itertools.combinations(range(len(f)), 2)
    return all(self._same_scalar(f"({f[i]})*({g[j]})", f"({f[j]})*({g[i]})") for i, j in crossed)

  def _same_quantity(self, a: str, b: str) -> bool:
    """Compares two scalars with units. One may omit its unit, but two units must agree."""
    (a, a_unit), (b, b_unit) = split_unit(a), split_unit(b)
    if a_unit and b_unit and not a_unit.may_describe_the_same(b_unit):
      return False
    a_unit, b_unit = (unit if unit and unit.bases else None for unit in (a_unit, b_unit))
    if (verdict := words.same_numeral(a, b)) is not None:
      return verdict and bool(a_unit) == bool(b_unit)
    a, b = words.in_digits(a), words.in_digits(b)
    if a_unit and b_unit and a_unit.bases == b_unit.bases:
      return self._same_scalar(f"({a})*({a_unit.size / b_unit.size})", b)
    if not (a_unit and b_unit) and self._same_scalar(a, b):
      return True
    pure = _pure_number(a, a_unit), _pure_number(b, b_unit)
    return bool(a_unit or b_unit) and all(pure) and self._same_scalar(*pure)

  def _same_scalar(self, a: str, b: str) -> bool:
    if words.bare(_without_index_names(a)) == words.bare(_without_index_names(b)):
      return True
    if words.is_prose(a) or words.is_prose(b):  # As a product, its words could be in any order.
      return words.bare(a).casefold() == words.bare(b).casefold()
    agreed = 0
    for x, y in self._values(a, b):
      if not self._same_value(x, y):
        return False
      agreed += 1
    return agreed > 0

  def _values(self, a: str, b: str) -> Iterator[tuple[Any, Any]]:
    """Yields the values of two expressions at each test point where both are defined."""
    with contextlib.suppress(Unreadable):
      f, g = read_expression(a), read_expression(b)
      for point in points(f, g):
        with contextlib.suppress(Undefined):
          yield value_at(f, point), value_at(g, point)

  def _same_value(self, a: Any, b: Any) -> bool:
    return same_value(sympy.S(a), sympy.S(b), self.tolerance)


def _with_imaginary_i(text: str, other: str) -> str:
  """Reads Python's 4j and SymPy's 4*I as 4i, if the other answer is a complex number."""
  lone_i = r"(?<![A-Za-z\\])i(?![A-Za-z])"
  if re.search(lone_i, text) or not re.search(lone_i, other) or "j" in other:
    return text
  return re.sub(r"(?<=[\d.])j(?![A-Za-z])|(?<=[-+*\d]) ?I(?![A-Za-z])", " i", text)


def _without_index_names(text: str) -> str:
  """Renames the index of a lone sum or product, since an infinite series is compared as text."""
  if not (index := _INDEX.match(text)) or len(_INDEX.findall(text)) > 1:
    return text
  renamed = re.sub(r"\\?[a-zA-Z]+", lambda x: "#" if x[0] == index[1] else x[0], text)
  return renamed.replace("^{#}", "^#")


def _paired(left: Sequence[Any], right: Sequence[Any], same: Callable[[Any, Any], bool]) -> bool:
  """Returns whether the items of two lists match one to one, in any order."""
  if len(left) != len(right):
    return False
  waiting = list(right)
  for item in left:
    partner = next((i for i, other in enumerate(waiting) if same(item, other)), None)
    if partner is None:
      return False
    del waiting[partner]
  return True


def _same_without_denominators(f: str, g: str) -> bool:
  """Compares equations after clearing denominators, so y - 1/x = 0 matches xy - 1 = 0."""
  with contextlib.suppress(Undefined):
    (p, below), (q, other) = (value_at(read_expression(x), {}).as_numer_denom() for x in (f, g))
    return not (below * other).is_number and sympy.cancel(p / q).is_number
  return False


def _is_equation(node: Node) -> bool:
  return node.kind == "relation" and set(node.marks) <= {"=", r"\in"}


def _is_label(text: str) -> bool:
  """Returns whether a side only names the unknown, as "x" and "a + b" do, with no calculation."""
  return bool(_NAME.fullmatch(text)) or not re.search(r"(?<![_{^])\d|^\d", text)


def _name(node: Node) -> str:
  """Returns the name that an equation defines, such as "x" for "x = 5", or else ""."""
  named = _is_equation(node) and _NAME.fullmatch(node.items[0].text)
  return words.bare(node.items[0].text) if named else ""


def _names(node: Node) -> set[str]:
  """Returns the unknowns that a list of equations defines. x_1 and x_2 both count as x."""
  return {_name(item).partition("_")[0] for item in node.items} - {""}


def _by_name(node: Node) -> Sequence[Node]:
  return sorted(node.items, key=_name) if all(map(_name, node.items)) else node.items


def _without_name(node: Node, other: Node) -> Node:
  """Returns the right side of "S = {1, 2}" or "(x, y) = (1, 2)" if `other` is a plain list."""
  whole = _name(node) and node.items[-1].kind in ("set", "tuple") and other.kind == "list"
  return node.items[-1] if whole else node


def _as_tuple(node: Node) -> Node:
  """Converts a vector to a tuple of its entries, and any other matrix to a tuple of its rows."""
  if node.kind != "matrix":
    return node
  is_vector = 1 in (len(node.items), *(len(row.items) for row in node.items))
  items = tuple(x for row in node.items for x in row.items) if is_vector else node.items
  return Node("tuple", "", items, ())


def _square(node: Node) -> tuple[bool, ...]:
  return tuple(mark in "[]" for mark in node.marks)


def _links(node: Node) -> Iterator[tuple[str, str]]:
  """Splits a chain of relations into (sign, left side minus right side), turning > into <."""
  for (left, right), mark in zip(itertools.pairwise(node.items), node.marks, strict=True):
    if mark in (">", r"\ge"):
      left, right, mark = right, left, MIRRORED[mark]
    yield mark, f"({left.text})-({right.text})"


def _pure_number(scalar: str, unit: Unit | None) -> str:
  """Converts a percentage or an angle to a plain number. Returns "" for any other unit."""
  if unit is None or unit.is_only("rad"):
    return scalar
  factor = "/100" if unit.is_only("%") else r"*\pi/180" if unit.is_only("°") else None
  return f"({scalar}){factor}" if factor else ""
