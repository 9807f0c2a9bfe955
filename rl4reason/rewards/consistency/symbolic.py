"""Derivations: each rewrite must equal the one before, and each equation keep its solutions."""

import functools
import itertools
import re
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rl4reason.rewards.consistency.steps import MAX_STEPS, Solution, Step, in_a_chain
from rl4reason.rewards.maths.notation import normalise
from rl4reason.rewards.pool import GraderPool

_LONGEST, _MOST_TIMEOUTS = 1000, 2
_POOL = GraderPool("rl4reason.rewards.consistency.algebra")
_DELIMITED = re.compile(
  r"\$\$([^$]{1,4000})\$\$|\$([^$\n]{1,1000})\$|\\\[(.{1,4000}?)\\\]|\\\((.{1,1000}?)\\\)"
  r"|\\begin\{(?:align|equation|gather)\w*\*?\}(.{1,4000}?)\\end\{",
  re.DOTALL,
)
# In plain text, mathematics is what lies between words and punctuation.
_PROSE = re.compile(
  r"(?<![\\a-zA-Z])(?!(?:sin|cos|tan|log|ln|exp|sqrt|pi|[a-z]?[xyz]{1,2})(?![a-z]))[a-zA-Z]{2,}"
  r"|[,:;?\n]|\.(?!\d)|^ *\d+[.)] ",
  re.MULTILINE,
)
_ROW = re.compile(r"\\\\|\\(?:implies|iff|Rightarrow|q?quad)|=>|\\text ?\{[^{}]*\}|\n")
_SCAFFOLD = re.compile(r"&|\\(?:begin|end)\{\w+\*?\}")
_NAME = re.compile(r"[a-zA-Z]'*(?:\([a-z]\))?")


class Form(NamedTuple):
  text: str
  variables: list[str]
  values: np.ndarray  # At the same points for every expression.

  def equals(self, other: "Form") -> bool:
    return np.allclose(self.values, other.values, rtol=1e-9, atol=1e-12)


class Algebra:
  """Gives up on a solution whose expressions keep running out of time."""

  def __init__(self) -> None:
    self.timeouts = 0

  def ask(self, function: str, *texts: str) -> Any:
    if self.timeouts >= _MOST_TIMEOUTS or max(map(len, texts)) > _LONGEST:
      return None
    status, result = _asked(function, *texts)
    self.timeouts += status == "timeout"
    return result if status == "ok" else None

  def form(self, text: str) -> Form | None:
    if not (found := (text := normalise(text[: _LONGEST + 1])) and self.ask("values", text)):
      return None
    values = np.array(found[1]) @ [1, 1j]
    return Form(text, found[0], values) if np.isfinite(values).all() else None


@functools.lru_cache(maxsize=8192)
def _asked(function: str, *texts: str) -> tuple[str, Any]:
  return _POOL.call(function, *texts)


def formulas(text: str) -> Iterator[tuple[int, str]]:
  """Each row of mathematics, with its start."""
  parts = [(x.start(x.lastindex or 0), x[x.lastindex or 0]) for x in _DELIMITED.finditer(text)]
  for start, part in parts or [(0, _PROSE.sub(lambda x: "\n" * len(x[0]), text))]:
    for row in re.finditer(r"\S[^\n]*", _ROW.sub(lambda x: "\n" * len(x[0]), part)):
      if not re.search(r"[<>]|\\(?:[lg]eq?|neq?)\b", row[0]):
        yield start + row.start(), _SCAFFOLD.sub("", row[0]).strip()


def has_algebra(text: str) -> bool:
  """Whether some formula calculates with a variable."""
  operation = r"(?<![a-zA-Z\\'\u2019])[a-z] ?[-+*^] ?[\d({a-z]|[-+*^] ?\d*[a-z](?![a-zA-Z'])"
  return any(re.search(operation, row) for _, row in formulas(text))


def read_derivation(question: str, text: str) -> Solution:
  reader = _Reader(question)
  for start, row in itertools.islice(formulas(text), 4 * MAX_STEPS):
    reader.read(start, row)
    if len(reader.steps) > MAX_STEPS or reader.algebra.timeouts >= _MOST_TIMEOUTS:
      return Solution()
  return Solution(in_a_chain(reader.steps), {"refuted": any(x.faults for x in reader.steps)})


class _Reader:
  """Starts from the question's longest formula. If that is an equation, so are the steps."""

  def __init__(self, question: str) -> None:
    self.algebra, self.steps = Algebra(), list[Step]()
    given = max((row for _, row in formulas(question)), key=len, default="").split("=")
    self._solves = len(given) == 2 and not _NAME.fullmatch(given[0].strip())
    self._last = self._difference(*given) if self._solves else self.algebra.form(given[-1])
    self._left = ""

  def read(self, start: int, row: str) -> None:
    first, *rest = sides = [side.strip() for side in row.split("=")]
    if self._solves:
      self._left = first or self._left
      for side in rest:
        self._equation(start, row, self._difference(self._left, side))
      return
    # A row that opens with a name or an equals sign goes on from the last; any other starts anew.
    if rest and first and not _NAME.fullmatch(first):
      self._last = self.algebra.form(first)
    for side in sides[1:]:
      if form := self.algebra.form(side):
        last, self._last = self._last, form
        comparable = (
          last
          and set(form.variables) <= set(last.variables)
          and (form.variables or not last.variables)
        )
        self._add(
          start, row, _label(form.values), bool(last and comparable and not form.equals(last))
        )

  def _equation(self, start: int, row: str, form: Form | None) -> None:
    """An identity is a side remark, and an equation in other variables cannot be checked."""
    if not form or not form.values.any():
      return
    last, is_false = self._last, not form.variables
    if last and last.variables == form.variables and _up_to_scale(last) != _up_to_scale(form):
      is_false = len(form.variables) == 1 and self._breaks(last, form)
    self._add(start, row, _up_to_scale(form), is_false)
    # After a case split, the next case follows from the same equation.
    if form.variables and not (last and not is_false and _NAME.fullmatch(self._left)):
      self._last = form

  def _breaks(self, last: Form, form: Form) -> bool:
    return self.algebra.ask("share_roots", last.text, form.text) is False

  def _difference(self, left: str, right: str) -> Form | None:
    return (
      self.algebra.form(f"({normalise(left)})-({normalise(right)})") if left and right else None
    )

  def _add(self, start: int, row: str, statement: Hashable, is_false: bool) -> None:
    self.steps.append(Step(start, row, statement, faults=["false_rewrite"] * is_false))


def _up_to_scale(form: Form) -> str:
  return _label(form.values / (form.values[0] or 1))


def _label(values: np.ndarray) -> str:
  return " ".join(f"{x + 0:.7g}" for x in values)
