"""Derivations: each rewrite must equal the one before, and each equation keep its solutions."""

import bisect
import functools
import itertools
import re
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rl4reason.consistency.equations import EquationReader
from rl4reason.consistency.steps import MAX_STEPS, REFUTED, Solution, Step, in_a_chain, sentences
from rl4reason.rewards.maths.notation import normalise
from rl4reason.rewards.pool import GraderPool

_LONGEST, _MOST_TIMEOUTS = 1000, 2
_POOL = GraderPool("rl4reason.consistency.algebra")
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
_REWRITE = re.compile(r"(?i)\b(?:simplify|expand|factor(?:i[sz]e)?|rewrite|multiply)\b")
_SOLVE = re.compile(r"(?i)\b(?:solve|solutions?|find|value of|roots?)\b")
_CONDITION = re.compile(
  r"(?i)\b(?:if|when|where|given|modulo|complex|integers?)\b|mod|[|<>]|floor|ceil|\\(?:[lg]e|ne|sqrt)"
)
_NOT_ASSERTED = re.compile(
  r"(?i)\b(?:if|let|try|trying|test\w*|suppose|set|setting|when|not|cannot|undefined|exclud\w+"
  r"|extraneous|vertex|contradict\w*)\b"
)


class Form(NamedTuple):
  """An expression, known by its values at fixed points."""

  text: str
  variables: list[str]
  values: np.ndarray  # At the same points for every expression.

  def equals(self, other: "Form") -> bool:
    return np.allclose(self.values, other.values, rtol=1e-9, atol=1e-12)


class Algebra:
  """Asks sympy in a worker, and gives up on a solution whose expressions keep timing out."""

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
  """Yields each row of mathematics in a text, with its start."""
  parts = [(x.start(x.lastindex or 0), x[x.lastindex or 0]) for x in _DELIMITED.finditer(text)]
  for start, part in parts or [(0, _PROSE.sub(lambda x: "\n" * len(x[0]), text))]:
    for row in re.finditer(r"\S[^\n]*", _ROW.sub(lambda x: "\n" * len(x[0]), part)):
      if not re.search(r"[<>]|\\(?:[lg]eq?|neq?)\b", row[0]):
        yield start + row.start(), _SCAFFOLD.sub("", row[0]).strip()


def has_algebra(text: str) -> bool:
  """Returns whether some formula in a text calculates with a variable."""
  operation = r"(?<![a-zA-Z\\'\u2019])[a-z] ?[-+*^] ?[\d({a-z]|[-+*^] ?\d*[a-z](?![a-zA-Z'])"
  return any(re.search(operation, row) for _, row in formulas(text))


def read_derivation(question: str, text: str) -> Solution:
  """Returns a solution's rows of algebra as steps, with those that are false or doubtful marked."""
  reader, arithmetic = _Reader(question), EquationReader()
  if len(found := list(sentences(text))) > 2 * MAX_STEPS:
    return Solution()
  starts = [start for start, _ in found]
  for start, row in itertools.islice(formulas(text), 4 * MAX_STEPS):
    sentence = found[bisect.bisect_right(starts, start) - 1][1]
    reader.read(start, row, is_asserted=not _NOT_ASSERTED.search(sentence))
    if len(reader.steps) > MAX_STEPS or reader.algebra.timeouts >= _MOST_TIMEOUTS:
      return Solution()
  steps = reader.steps
  for start, sentence in found:
    if any(x.holds is False for x in list(arithmetic.read(sentence))):
      steps.append(Step(start, sentence, None, faults=["false_arithmetic"]))
  steps.sort(key=lambda step: step.start)
  is_refuted = any(fault in REFUTED for step in steps for fault in step.faults)
  return Solution(in_a_chain(steps), {"refuted": is_refuted})


class _Reader:
  """Checks the steps of a derivation, starting from the longest formula in the question.

  If that formula is an equation, each step must keep its solutions. Otherwise each step must keep
  its value.
  """

  def __init__(self, question: str) -> None:
    self.algebra, self.steps = Algebra(), list[Step]()
    rows = [row for _, row in formulas(question)]
    given = max(rows, key=len, default="").split("=")
    self._solves = len(given) == 2 and not _NAME.fullmatch(given[0].strip())
    self._last = self._difference(*given) if self._solves else self.algebra.form(given[-1])
    self._given, self._name, self._left = self._last, given[0].strip(), ""
    task = _SOLVE if self._solves else _REWRITE
    is_alone = sum(not _NAME.fullmatch(row.strip(".,")) and len(row) > 1 for row in rows) == 1
    self._can_refute = bool(task.search(question)) and is_alone and not _CONDITION.search(question)

  def read(self, start: int, row: str, *, is_asserted: bool) -> None:
    """Adds a step for each equals sign of a row."""
    first, *rest = (side.strip() for side in row.split("="))
    can_refute = self._can_refute and is_asserted
    if self._solves:
      self._left = first or self._left
      for side in rest:
        self._equation(start, row, self._difference(self._left, side), can_refute=can_refute)
      return
    # A row that opens with the question's name or an equals sign goes on from the last.
    if rest and first and first != self._name:
      self._last = None if _NAME.fullmatch(first) else self.algebra.form(first)
    for side in rest:
      last, form = self._last, self.algebra.form(side)
      self._last = form
      if form:
        is_false = bool(last and can_refute and self._is_unequal(last, form))
        self._add(start, row, _label(form.values), is_false)

  def _is_unequal(self, last: Form, form: Form) -> bool:
    """Returns whether `form` is meant as a rewrite of `last` but has another value.

    Setting an expression to a constant, or bringing in a new variable, is not a rewrite.
    """
    given = set(self._given.variables if self._given else ())
    is_rewrite = set(form.variables) <= set(last.variables) <= given
    is_set_to_a_constant = last.variables and not form.variables
    return is_rewrite and not is_set_to_a_constant and not form.equals(last)

  def _equation(self, start: int, row: str, form: Form | None, *, can_refute: bool) -> None:
    """Records an equation as a step, and marks it false if it loses the earlier solutions.

    Identities are skipped as side remarks. An equation in other variables cannot be checked.
    """
    if not form or not form.values.any() or not form.variables:
      return
    # One case of a split need not follow from the case before, but it does from the question.
    is_false = can_refute and all(self._breaks(x, form) for x in (self._last, self._given))
    self._add(start, row, _up_to_scale(form), is_false)
    if self._last and form.variables == self._last.variables:
      self._last = form

  def _breaks(self, earlier: Form | None, form: Form) -> bool:
    if not earlier or earlier.variables != form.variables or len(form.variables) != 1:
      return False
    is_same = _up_to_scale(earlier) == _up_to_scale(form)
    return not is_same and self.algebra.ask("share_roots", earlier.text, form.text) is False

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
