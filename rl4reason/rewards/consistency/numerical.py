"""Steps of arithmetic: each is recomputed, and its numbers are traced back to the question."""

import decimal
import re
from fractions import Fraction

from rl4reason.rewards.arithmetic import exact
from rl4reason.rewards.consistency.equations import NUMERAL, Equation, Tree, equations_in, leaves
from rl4reason.rewards.consistency.steps import MAX_STEPS, Solution, Step, sentences
from rl4reason.rewards.maths.words import in_digits

_SIX_DIGITS = decimal.Context(prec=6)
_WORDS = {"twice": 2, "double": 2, "doubled": 2, "half": 2, "thrice": 3, "triple": 3, "dozen": 12}
_WORDS |= {"third": 3, "thirds": 3, "quarter": 4, "fourth": 4, "fifth": 5, "hundred": 100}


def label(value: Fraction) -> str:
  return str(_SIX_DIGITS.divide(value.numerator, value.denominator).normalize())


def read_arithmetic(question: str, text: str, answer: Fraction | None) -> Solution:
  steps: list[Step] = []
  equations: list[Equation] = []
  latest: dict[str, int] = {}
  for start, sentence in sentences(text):
    for equation in equations_in(sentence):
      if len(steps) == MAX_STEPS:
        return Solution()
      inputs = tuple(map(label, leaves(equation.tree)))
      parents = tuple(dict.fromkeys(latest[x] for x in inputs if x in latest))
      known = {x: steps[latest[x]].derivations[-1] for x in inputs if x in latest}
      step = Step(start, sentence, label(equation.value), inputs, parents)
      step.derivations = tuple(_derivations(equation.tree, known))
      step.faults += [] if equation.holds else ["false_arithmetic"]
      latest[label(equation.value)] = len(steps)
      steps.append(step)
      equations.append(equation)
  return Solution(steps, _doubts(question, steps, equations, answer) if steps else {})


def _derivations(tree: Tree, known: dict[str, int]) -> list[int]:
  """The signature of each operation in `tree`, the whole last. Sums are not regrouped."""
  if not isinstance(tree, tuple):
    return []
  below = [_derivations(x, known) for x in tree[1:]]
  own = [
    found[-1] if isinstance(x, tuple) else known.get(label(x), hash(label(x)))
    for x, found in zip(tree[1:], below, strict=True)
  ]
  return [*below[0], *below[1], hash((tree[0], *(sorted(own) if tree[0] in "+*" else own)))]


def _givens(question: str) -> list[set[Fraction]]:
  """For each number in the question, the forms that it may take in a solution."""
  found = []
  pattern = rf"(\d{{1,9}})/([1-9]\d{{0,8}})|({NUMERAL})( ?%| percent)?|([a-z]+(?:-[a-z]+)?)"
  for top, bottom, digits, percent, word in re.findall(pattern, question.lower()):
    if top:
      share = Fraction(int(top), int(bottom))
      found.append({share, Fraction(bottom), Fraction(top), 1 - share})
    elif percent:
      share = exact(digits.replace(",", "")) / 100
      found.append({share, 100 * share, 1 - share, 1 + share, 100 - 100 * share})
    elif digits:
      found.append({exact(digits.replace(",", ""))})
    elif value := _spelt(word) or next(filter(None, map(_spelt, word.split("-"))), None):
      found.append({Fraction(value), Fraction(1, value)})
  return found


def _spelt(word: str) -> int | None:
  digits = in_digits(word)
  return int(digits) if digits.isdecimal() else _WORDS.get(word)


def _doubts(
  question: str, steps: list[Step], equations: list[Equation], answer: Fraction | None
) -> dict[str, float]:
  """Also marks the steps that lead nowhere."""
  givens, results = _givens(question), [x.value for x in equations]
  last = max((n for n, x in enumerate(results) if x == answer), default=len(steps) - 1)
  needed, uses = {last}, set[Fraction]()
  for n in range(last, -1, -1):
    if n in needed:
      needed.update(steps[n].parents)
      uses.update(leaves(equations[n].tree))
  unused = [n for n, x in enumerate(results) if n not in needed and x not in uses and x != answer]
  for n in unused:
    steps[n].faults.append("unused_result")
  ignored = [x for x in givens if x.isdisjoint(uses) and x != {1}]
  return {
    "false_arithmetic": not all(x.holds for x in equations),
    "unused_result": bool(unused),
    "ignored_givens": min(len(ignored), 3) / 3,
    "endless_fraction": any((1000 * x).denominator > 1 for x in results),
    "fraction_on_the_way": any(x.denominator > 1 for x in results),
    "not_positive": any(x <= 0 for x in results) or (answer or 1) < 0,
    "fractional_answer": answer is not None and answer.denominator > 1,
  }
