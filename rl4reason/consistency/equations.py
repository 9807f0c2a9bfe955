"""Finds the equalities in a solution's sentences, and says which are true and which false.

An equality is called false only if both of its sides were read whole, and no usual shorthand
explains it: rounding, a change of units, "50 + 10% = 55", or a running "3 + 4 = 7 * 2 = 14".
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from rl4reason.consistency.parsing import Parsed, Token, Tree, leaves, parse, tokens_in
from rl4reason.consistency.sides import Side, side_after, side_before

_LONGEST_SENTENCE = 4000
_CALCULATOR_MARK = re.compile(r"<<([^<>]{1,300})>>")
# The sentence denies its equation, or is not about ordinary decimal arithmetic.
_NOT_ASSERTED = re.compile(
  r"(?i)\b(?:false|incorrect|wrong|mistake|contradict\w*|impossible|untrue|not (?:true|correct)"
  r"|p?mod|modulo|base[- ]\w+|binary|[ap]\.?m|o'clock|remainder)\b|\\[pb]?mod|\\equiv|\?"
)
_SUPPOSED = re.compile(r"(?i)\b(?:if|or|when|suppose|try|trying|case|for|assum\w+|test\w*)\b")
_MEASURE = re.compile(
  r"(?i)second|min|hour|hr|day|week|month|year|inch|f[eo]{2}t|yard|mile|met[er]{2}|cm|km|gram|kg"
  r"|pound|ounce|ton|lit[er]{2}|ml|gallon|quart|pint|cup|cent|dollar|penn|nickel|dime|pair"
)
_CONVERSIONS = {2, 3, 4, 5, 7, 8, 12, 16, 20, 24, 25, 30, 36, 52, 60, 100, 365, 1000, 2000, 3600}
_SCALE = re.compile(r"(?i)(?:dozen|hundred|thousand|[mb]illion|squared|cubed|times|half)s?")


class Equation(NamedTuple):
  """One link in a chain of equalities."""

  tree: Tree  # The left side.
  value: Fraction  # The right side's value.
  holds: bool | None  # None if the sides differ, but may have been misread.
  continues: bool  # Whether the left side is the right side of the equation before.


class EquationReader:
  """Reads the sentences of one solution in order, and remembers the values given to names."""

  def __init__(self) -> None:
    self._names: dict[str, Fraction] = {}
    self._unsettled: set[str] = set()  # Names that were only supposed, or have changed value.
    self._last_side: list[Token] = []

  def read(self, sentence: str) -> Iterator[Equation]:
    """Yields the sentence's calculator marks if it has any, or else its written equalities."""
    if len(sentence) > _LONGEST_SENTENCE or not re.search(r"=|equals|approx|\u2248", sentence):
      self._last_side = []
      return
    is_asserted, is_supposed = not _NOT_ASSERTED.search(sentence), bool(_SUPPOSED.search(sentence))
    for text in _CALCULATOR_MARK.findall(sentence) or [sentence]:
      parts, signs = self._split(tokens_in(text))
      name = None  # The name at the head of the current chain of equalities.
      for number, sign in enumerate(signs):
        left, right = side_before(parts[number]), side_after(parts[number + 1])
        continues = number > 0 and left.is_whole_part
        if [token.kind for token in left.tokens] == ["name"]:
          name = left.tokens[0].text
          self._assign(name, right, is_settled=left.is_certain and not is_supposed)
          continue
        name = name if continues else None
        may_run_on = number + 1 < len(signs) and right.is_whole_part
        found = self._compare(left, right, sign, continues=continues, may_run_on=may_run_on)
        if found and name and (stated := parse(right.tokens, self._names)):
          self._names[name] = stated.value  # Later steps are judged by what this one concludes.
        if found:
          yield found if is_asserted or found.holds else found._replace(holds=None)

  def _split(self, tokens: list[Token]) -> tuple[list[list[Token]], list[str]]:
    """Splits at the equals signs. A row that opens with one goes on from the row before."""
    parts, signs = [list[Token]()], []
    for token in tokens:
      if token.kind != "equals":
        parts[-1].append(token)
        continue
      while parts[-1] and parts[-1][-1].text == ";":
        parts[-1].pop()
      parts.append([])
      signs.append(token.text)
    if signs and not parts[0] and side_after(self._last_side).is_whole_part:
      parts[0] = self._last_side
    self._last_side = list(itertools.takewhile(lambda x: x.text != ";", parts[-1]))
    return parts, signs

  def _assign(self, name: str, right: Side, *, is_settled: bool) -> None:
    """Remembers a name's value. One that may be rounded, or that has changed, refutes nothing."""
    found = parse(right.tokens, self._names)
    if not found or not right.is_certain:
      self._names.pop(name, None)
      return
    is_new_value = self._names.get(name, found.value) != found.value
    is_rounded = any("." in token.text for token in right.tokens)
    if not is_settled or is_new_value or is_rounded or self._has_unsettled(right):
      self._unsettled.add(name)
    self._names[name] = found.value

  def _has_unsettled(self, side: Side) -> bool:
    return any(token.text in self._unsettled for token in side.tokens)

  def _compare(
    self, left: Side, right: Side, sign: str, *, continues: bool, may_run_on: bool
  ) -> Equation | None:
    lefts = [x for tokens in left.readings() if (x := parse(tokens, self._names))]
    rights = [x for tokens in right.readings() if (x := parse(tokens, self._names))]
    lefts = [x for x in lefts if isinstance(x.tree, tuple) or continues]
    if not lefts or not rights or not any(isinstance(x[0].tree, tuple) for x in (lefts, rights)):
      return None
    for a, b in itertools.product(lefts, rights):
      if _agree(a, b, right.tokens, is_approximate=sign != "="):
        stated = 100 * b.value if _is_percentage(right.tokens) else b.value
        return Equation(a.tree, stated, True, continues)
    a, b = lefts[0], rights[0]
    runs_on = right.tokens[0].kind == "number" and leaves(b.tree)[0] == a.value != 0
    if may_run_on and runs_on:
      return Equation(a.tree, a.value, True, continues)
    is_read = left.is_certain and right.is_certain
    if _has_names(left) or _has_names(right):
      # Unless values are being put in, "x + 4 = 8" may be a new equation about a new x.
      puts_in_values = not _has_names(right) and (continues or isinstance(b.tree, tuple))
      if not (is_read and puts_in_values) or self._has_unsettled(left):
        return None
    elif not is_read and not isinstance(a.tree, tuple):
      return None
    is_false = is_read and sign == "=" and not _may_be_shorthand(left, right, a.value, b.value)
    return Equation(a.tree, b.value, False if is_false else None, continues)


def _has_names(side: Side) -> bool:
  return any(token.kind == "name" for token in side.tokens)


def _is_percentage(tokens: Sequence[Token]) -> bool:
  return len(tokens) == 2 and tokens[1].text == "%"


def _agree(left: Parsed, right: Parsed, written: Sequence[Token], *, is_approximate: bool) -> bool:
  """Returns whether two values are equal, given that a plain number may be rounded either way."""
  numerals = [token.text for token in written if token.kind == "number"]
  places = [len(x.partition(".")[2].rstrip("0")) for x in numerals if "." in x]
  is_plain = not isinstance(right.tree, tuple)
  last_digit = Fraction(1, 10 ** max(places, default=0)) * is_plain
  slack = abs(left.value) * (Fraction(1, 20) if is_approximate else _rounding_in(left, right))
  pairs = [(left.value, right.value)]
  if _is_percentage(written):
    pairs = [(left.value, 100 * right.value), (100 * left.value, 100 * right.value)]
  return any(abs(a - b) < last_digit or abs(a - b) <= slack for a, b in pairs)


def _rounding_in(*sides: Parsed) -> Fraction:
  """Returns the relative error that operands such as 0.333 and 1.67 may bring into a product."""
  error = Fraction(0)
  for side in sides:
    is_product = isinstance(side.tree, tuple) and side.tree[0] in "*/^"
    for x in leaves(side.tree) if is_product else ():
      places = next((n for n in range(12) if (x * 10**n).denominator == 1), 0)
      if places > 1 and (x * 10**places) % 5:
        error += 1 / abs(x * 10**places)
  return error


def _may_be_shorthand(left: Side, right: Side, a: Fraction, b: Fraction) -> bool:
  """Returns whether units, or a percentage that is added on, could explain why a is not b."""
  words = [word for unit in (*left.units, *right.units) for word in unit.split()]
  if any(map(_SCALE.fullmatch, words)):
    return True
  for side in (left, right):
    texts = [token.text for token in side.tokens]
    numbers = sum(token.kind == "number" for token in side.tokens)
    is_sum = "+" in texts or "-" in texts[1:]
    if is_sum and (0 < texts.count("%") < numbers or len(_kinds_of(side.units)) > 1):
      return True
  ratio = max(abs(a / b), abs(b / a)) if a and b else None
  has_percent = any(token.text == "%" for token in (*left.tokens, *right.tokens))
  if has_percent and ratio and round(ratio) in (100, 10_000):
    return True
  return any(map(_MEASURE.match, words)) and ratio in _CONVERSIONS


def _kinds_of(units: Sequence[str]) -> set[str]:
  return {unit.split()[0].lower().removesuffix("s") for unit in units}
