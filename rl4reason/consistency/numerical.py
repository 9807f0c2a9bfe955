"""Reads a solution as steps of arithmetic, recomputes each, and traces its numbers' sources."""

import dataclasses
import decimal
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from rl4reason.consistency.equations import Equation, EquationReader
from rl4reason.consistency.parsing import NUMERAL, Tree, leaves, partial_results
from rl4reason.consistency.steps import MAX_STEPS, Fault, Solution, Step, sentences
from rl4reason.rewards.maths.words import in_digits
from rl4reason.rewards.numbers import exact

_NUMBER = re.compile(
  rf"(?:(\d{{1,9}}) (?:and )?)?(\d{{1,9}})/([1-9]\d{{0,8}})|({NUMERAL})( ?\\?%| percent| cents?\b)?"
  r"|([a-z]+(?:-[a-z]+)?)"
)
_MULTIPLES = {"twice": 2, "double": 2, "doubled": 2, "doubles": 2, "thrice": 3, "triple": 3}

_SIX_DIGITS = decimal.Context(prec=6)
_MOST_IN_PROSE = 8  # The numbers of one sentence that are traced.
_MOST_COMBINED = 40  # The latest numbers that a writer may have combined in their head.
_UNTRACED = ("unfounded_number", "misquoted_given", "miscarried_result")
_EVERYDAY = tuple(map(Fraction, (1, 2, 12, 60, 100, 1000, 10**6)))
_CALCULATES = re.compile(r"[=+*\u00d7]|\\(?:times|frac|div)")
_NUMBERING = re.compile(
  r"(?i)^\W{0,9}(?:step )?\d{1,3}[.:)](?!\d)|#\d+|\bstep \d+|\b\d{1,9}(?:st|nd|rd|th)\b"
)
_HEDGE = re.compile(
  r"(?i)\b(?:however|but (?:since|this|we|the)|mistake|error|impossible|wait|actually|seems?"
  r"|assum\w+|contradict\w*|incorrect|re-?(?:evaluate|consider|check)|cannot|can't"
  r"|not (?:possible|provided|given|specified)|(?:doesn't|does not) make sense)\b"
)
_ASKS_FOR_A_COUNT = re.compile(r"(?i)\bhow (?:many|much|old)\b")
_INVITES_A_FRACTION = re.compile(r"(?i)\d\.\d*[1-9]|\d/\d|frac|ratio|average|probab|decimal|-\d")

_MULTIPLES |= {"tripled": 3, "triples": 3, "quadruple": 4, "dozen": 12, "hundred": 100}
_PARTS = {"half": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5, "sixth": 6, "tenth": 10}
# Common knowledge, by a pattern for the words that call for it.
_CONSTANTS = {
  "minute|hour|second": (60, 3600),
  "hour": (24,),
  "week|day|daily": (7, 2, 5),
  "month": (4, 12, 28, 30, 31),
  "year|annual": (12, 52, 365),
  r"inch|f[eo]{2}t|yard|mile": (3, 12, 36, 5280),
  "ounce|pound|ton|gallon|quart|pint|cup": (4, 8, 16, 128, 2000),
  r"gram|kg|met[er]{2}|km|cm|lit[er]{2}|ml": (100, 1000),
  "percent|%|cent": (100,),
  "quarter|dime|nickel|penn": (5, 10, 25, 100),
  "decade|century": (10, 100),
  "leg|wheel|side": (4, 6, 8),
}


class Given(NamedTuple):
  """A number in the question."""

  forms: frozenset[Fraction]  # What a solution may write for it, such as 20, 0.2 or 0.8 for 20%.
  sentence: int
  is_numeral: bool


def givens_in(question: str) -> list[Given]:
  """Returns the question's numbers, in digits or in words, apart from 1."""
  return [
    Given(frozenset(forms), number, is_numeral)
    for number, (_, sentence) in enumerate(sentences(question))
    for forms, is_numeral in numbers_in(sentence)
    if forms != {1}
  ]


def constants_for(text: str) -> set[Fraction]:
  """Returns the numbers that need no source in a text on this subject, such as 60 for hours."""
  text = text.lower()
  found = [x for pattern, values in _CONSTANTS.items() if re.search(pattern, text) for x in values]
  return {Fraction(0), Fraction(1), Fraction(2)} | {
    form for x in found for form in (Fraction(x), Fraction(1, x), Fraction(x, 100))
  }


def numbers_in(text: str) -> Iterator[tuple[set[Fraction], bool]]:
  """Yields the forms of each number in a text, and whether it is written in digits."""
  for whole, top, bottom, digits, percent, word in _NUMBER.findall(text.lower()):
    if top:
      share = Fraction(int(top), int(bottom))
      yield {share + int(whole or 0), share, Fraction(bottom), Fraction(top), 1 - share}, True
    elif percent:
      share = exact(digits.replace(",", "")) / 100
      yield {scale * x for x in (share, 1 - share, 1 + share) for scale in (1, 100)}, True
    elif digits:
      yield {exact(digits.replace(",", ""))}, True
    elif forms := _spelt(word) or set().union(*map(_spelt, word.split("-"))):
      yield forms, False


def _spelt(word: str) -> set[Fraction]:
  if parts := _PARTS.get(word.removesuffix("s")):
    return {Fraction(parts), *(Fraction(n, parts) for n in range(1, parts))}
  digits = in_digits(word)
  value = int(digits) if digits.isdecimal() else _MULTIPLES.get(word)
  return {Fraction(value)} if value else set()


@dataclasses.dataclass
class _Sentence:
  start: int
  text: str
  equations: list[Equation]


def label(value: Fraction) -> str:
  """Returns a value to six digits, which is how steps are matched between solutions."""
  return str(_SIX_DIGITS.divide(value.numerator, value.denominator).normalize())


def read_arithmetic(question: str, text: str, answer: Fraction | None) -> Solution:
  """Returns the solution's equations, and the sentences that give ground for doubt, as steps."""
  reader, read, count = EquationReader(), list[_Sentence](), 0
  for start, words in sentences(text):
    read.append(_Sentence(start, words, list(reader.read(words))))
    count += len(read[-1].equations)
    if len(read) > 2 * MAX_STEPS or count > MAX_STEPS:
      return Solution()

  tracer = _Tracer(question, read, answer)
  for number, sentence in enumerate(read):
    tracer.read(number, sentence)
  faults = {fault for step in tracer.steps for fault in step.faults}
  is_odd = answer is not None and (answer.denominator > 1 or answer < 0)
  expects_a_count = _ASKS_FOR_A_COUNT.search(question) and not _INVITES_A_FRACTION.search(question)
  signs = {
    "false_arithmetic": "false_arithmetic" in faults,
    "unused_result": "unused_result" in faults,
    "untraced_number": not faults.isdisjoint(_UNTRACED),
    "hedged": "hedged" in faults,
    "ignored_givens": min(len(tracer.ignored), 3) / 3,
    "ignored_numeral": any(given.is_numeral for given in tracer.ignored),
    "odd_count": bool(is_odd and expects_a_count),
  }
  return Solution(tracer.steps, signs, frozenset(map(label, tracer.known)))


class _Tracer:
  """Walks through a solution, and keeps the numbers that it has accounted for so far."""

  def __init__(self, question: str, read: Sequence[_Sentence], answer: Fraction | None) -> None:
    self.steps: list[Step] = []
    self._givens, self._answer = givens_in(question), answer
    self._constants = constants_for(question + " ".join(x.text for x in read))
    self.known = {abs(x): None for given in self._givens for x in given.forms}
    self._results: dict[str, int] = {}  # The latest step with each value.
    self._unused: list[Fraction] = []
    self._used_operands: list[Fraction] = []
    # The last sentence in which each number is calculated with.
    self._last_use = {x: n for n, sentence in enumerate(read) for x in _operands_in(sentence)}
    self._last_calculation = max((n for n, x in enumerate(read) if x.equations), default=0)
    self.ignored = [x for x in self._givens if x.forms.isdisjoint(self._last_use)]

  def read(self, number: int, sentence: _Sentence) -> None:
    """Adds the sentence's steps."""
    first = len(self.steps)
    for place, equation in enumerate(sentence.equations, start=1):
      self._add_equation(sentence, equation)
      rest, value = sentence.equations[place:], abs(equation.value)
      is_carried = any(x.continues or value in map(abs, leaves(x.tree)) for x in rest)
      if rest and not is_carried and not self._is_used_after(number, value):
        self._unused.append(value)
    if sentence.equations:
      value = abs(sentence.equations[-1].value)
      is_used = self._is_used_after(number, value)
      if not is_used and number != self._last_calculation and value != self._answer:
        self.steps[-1].faults.append("unused_result")
        self._unused.append(value)
    else:
      self._add_prose(sentence)
    if _HEDGE.search(sentence.text):
      if first == len(self.steps):
        self.steps.append(Step(sentence.start, sentence.text, None))
      self.steps[first].faults.append("hedged")

  def _add_equation(self, sentence: _Sentence, equation: Equation) -> None:
    operands = leaves(equation.tree)
    inputs = tuple(map(label, operands))
    earlier = {x: self._results[x] for x in inputs if x in self._results}
    derivations = {x: self.steps[n].derivations[-1] for x, n in earlier.items()}
    step = Step(sentence.start, sentence.text, label(equation.value), inputs)
    step.parents, step.value = tuple(dict.fromkeys(earlier.values())), label(abs(equation.value))
    step.derivations = tuple(_derivations(equation.tree, derivations)) or (hash(inputs),)
    if not equation.holds:
      step.faults.append("doubtful_arithmetic" if equation.holds is None else "false_arithmetic")
    if not equation.continues:
      own = [abs(x) for x, name in zip(operands, inputs, strict=True) if name not in earlier]
      step.faults += self._faults_of({x, 100 * x} for x in own)
      step.cues = {"sets_up": not earlier, "reuses_given": any(map(self._is_used_up, own))}
      step.cues["returns_a_given"] = any(equation.value in x.forms for x in self._givens)
      step.cues["is_equation"] = True
      self._used_operands += set(own)
    step.cues["restates"] = equation.continues
    self._results[label(equation.value)] = len(self.steps)
    self._learn([*partial_results(equation.tree), equation.value, equation.value / 100])
    self.steps.append(step)

  def _add_prose(self, sentence: _Sentence) -> None:
    """Makes a step of a sentence that states a new number without showing its calculation."""
    text = _NUMBERING.sub("", sentence.text)
    numerals = (forms for forms, is_numeral in numbers_in(text) if is_numeral)
    new = [forms for forms in itertools.islice(numerals, _MOST_IN_PROSE) if self._is_new(forms)]
    if new:
      step = Step(sentence.start, sentence.text, None, value=label(max(new[-1])))
      step.faults += self._faults_of(new, is_calculated="=" in text)
      step.cues["untraced"] = not all(map(self._is_one_step_away, new))
      self._learn(itertools.chain(*new))
      self.steps.append(step)

  def _faults_of(
    self, numbers: Iterable[set[Fraction]], is_calculated: bool = False
  ) -> list[Fault]:
    """Returns why the first number that has no source is suspect, if there is such a number."""
    for forms in filter(self._is_new, numbers):
      if is_calculated or self._is_one_step_away(forms):
        continue
      if any(_look_alike(min(forms), x) for x in _numerals(self.ignored)):
        return ["misquoted_given"]
      is_altered = any(_look_alike(min(forms), x) for x in self._unused)
      return ["miscarried_result" if is_altered else "unfounded_number"]
    return []

  def _is_new(self, forms: set[Fraction]) -> bool:
    return forms.isdisjoint(self.known) and forms.isdisjoint(self._constants)

  def _is_one_step_away(self, forms: set[Fraction]) -> bool:
    """Returns whether one operation on the known numbers gives this one, or it is one rounded."""
    recent = list(itertools.islice(reversed(self.known), _MOST_COMBINED))
    if any(abs(x - y) < 1 and x.denominator > 1 for x in recent[:3] for y in forms):
      return True
    for x, a in itertools.product(forms, [*recent, *_EVERYDAY]):
      others = (abs(x - a), x + a, *((x / a, x * a) if a else ()), *((a / x,) if x else ()))
      if any(b in self.known for b in others):
        return True
    return False

  def _is_used_after(self, sentence: int, value: Fraction) -> bool:
    return any(self._last_use.get(x, -1) > sentence for x in (value, value / 100))

  def _is_used_up(self, value: Fraction) -> bool:
    return (
      0 < sum(value in given.forms for given in self._givens) <= self._used_operands.count(value)
    )

  def _learn(self, values: Iterable[Fraction]) -> None:
    self.known |= dict.fromkeys(map(abs, values))


def _numerals(givens: Iterable[Given]) -> list[Fraction]:
  return [x for given in givens if given.is_numeral for x in given.forms]


def _operands_in(sentence: _Sentence) -> set[Fraction]:
  """Returns the numbers that a sentence calculates with. In algebra, that is all of them."""
  found = {abs(x) for equation in sentence.equations for x in partial_results(equation.tree)[:-1]}
  if _CALCULATES.search(sentence.text):
    written = itertools.islice(numbers_in(sentence.text), MAX_STEPS)
    found.update(x for forms, _ in written for x in forms)
  return found


def _look_alike(a: Fraction, b: Fraction) -> bool:
  """Returns whether two numbers have the same digits, or differ in one digit or one zero."""
  x, y = (label(value).partition("E")[0].replace(".", "").strip("0") for value in (a, b))
  if sorted(x) == sorted(y):
    return True
  x, y = (f"{float(value):.6g}" if abs(value) < 10**15 else "" for value in (a, b))
  return len(x) == len(y) and sum(p != q for p, q in zip(x, y, strict=True)) == 1


def _derivations(tree: Tree, known: dict[str, int]) -> list[int]:
  """Returns a signature for each operation in `tree`, the whole last. Sums are not regrouped."""
  if not isinstance(tree, tuple):
    return []
  below = [_derivations(x, known) for x in tree[1:]]
  own = [
    found[-1] if isinstance(x, tuple) else known.get(label(x), hash(label(x)))
    for x, found in zip(tree[1:], below, strict=True)
  ]
  return [*below[0], *below[1], hash((tree[0], *(sorted(own) if tree[0] in "+*" else own)))]
