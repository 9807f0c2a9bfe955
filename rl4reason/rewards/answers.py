"""Grades a response's final answer against the gold one."""

import ast
import dataclasses
import functools
import re
from fractions import Fraction

from rl4reason.data.example import Example
from rl4reason.data.options import Options, found_in, several_labels
from rl4reason.data.values import stated_answer
from rl4reason.rewards.extraction import AnswerFormat, after_thought, extract_answer, written_as
from rl4reason.rewards.maths.notation import normalise, rational
from rl4reason.rewards.maths.units import split_unit
from rl4reason.rewards.numbers import MAX_CHARACTERS, as_number, exact
from rl4reason.rewards.pool import GraderPool, WorkerLost, failure_status
from rl4reason.rewards.protocol import parts_of
from rl4reason.rewards.scoring import Grade
from rl4reason.rollouts.responses import Response
from rl4reason.runtime.defaults import auto
from rl4reason.runtime.settings import NonNegative, Probability

# "None" and "Na" are real answers, so the last group keeps its case.
_MISSING = re.compile(
  r"(?i:#?n/a|n\.a\.|<na>|not ?found|tbd|todo|proof|missing)|NA|NaN|nan|null|NULL|[-?]*"
  r"|#(?:NAME\?|VALUE!|REF!|DIV/0!|NUM!|NULL!|SPILL!|CALC!|ERROR!|#+)|Err:\d{3}"
)
# A spreadsheet turns 1/2 into a date, and rounds a long integer to six digits.
_SPREADSHEET_DAMAGE = re.compile(
  r"\d\d?-(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)|\d\.\d{5}E\+(?:1[1-9]|[2-9]\d)"
)
_BRACKETED_UNIT = re.compile(r"(.*[\d}])\s+\(([A-Za-z][A-Za-z .'/-]+|[$%mgsL])\)")
_LISTED_ITEM = re.compile(r"""\[\s*(['"])((?:(?!\1).)*)\1\s*\]""")

_LABEL = re.compile(r"[(~]*(\w)~?(?:$|\)|[.:][ ~])")
_LEAD_IN = re.compile(r"(?i)^(?:the )?(?:option|choice|answer)(?: is)?[ ~:]+")
_CURRENCIES = {"$": "dollars", "\u20ac": "euros", "\u00a3": "pounds", "\u00a5": "yen"}
_PRICE = re.compile(rf"\s*(-?)\\?([{''.join(_CURRENCIES)}]) ?([\d.,{{}}]+)\s*")
_POOL = GraderPool("rl4reason.rewards.maths.comparison")

_NEAR = Fraction(1, 100)


def is_missing(gold: str) -> bool:
  """Returns whether `gold` is a placeholder or a spreadsheet's damage, and so no answer at all."""
  return bool(_MISSING.fullmatch(gold.strip()) or _SPREADSHEET_DAMAGE.fullmatch(gold.strip()))


def readings(gold: str) -> list[str]:
  """Returns the texts that `gold` stands for. A response that equals any of them is right.

  `9 (apples)` is also 9 apples, and the printed list `['5']` is also its one item.
  """
  if is_missing(gold) or len(gold) > MAX_CHARACTERS:
    return []
  gold = gold.strip()
  if items := _printed_list(gold):
    inner = readings(items[0]) if len(items) == 1 else [f"({', '.join(items)})"]
    return [*inner, gold] if inner else []
  if gold.endswith(")") and (match := _BRACKETED_UNIT.fullmatch(gold)):
    return [rf"{match[1]} \text{{ {match[2].replace('$', 'dollars')}}}", gold]
  return [gold]


def _printed_list(text: str) -> list[str]:
  """Returns the items of a list of strings as Python prints it, or nothing for other text."""
  if not re.match(r"""\[\s*['"]""", text):
    return []
  text = re.sub(r"""(?<!\\)(?:\\[nr])+(?=['"]\s*[,\]])""", "", text)  # An item's last line break.
  # Python's own reading would take the \f of a lone backslash for a form feed.
  if "\\\\" not in text and (single := _LISTED_ITEM.fullmatch(text)):
    return [single[2]]
  try:
    items = ast.literal_eval(text if "\\\\" in text else text.replace("\\", "\\\\"))
  except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
    return []
  return list(dict.fromkeys(map(str, items))) if isinstance(items, list) else []


@dataclasses.dataclass(slots=True)
class CorrectAnswer:
  """Reward 1 if the response's final answer denotes the same thing as the example's, else 0."""

  answer_format: AnswerFormat = auto("boxed")  # See `extract_answer`.
  tolerance: NonNegative = auto(0.0)  # The share of the gold value by which a number may be off.
  after: AnswerFormat | None = None  # Grades only what follows this, such as "</think>".

  concurrent = True

  def __call__(self, example: Example, response: Response) -> Grade:
    answer = self.extract(response)
    if answer is None:
      return Grade(0, "no_answer")
    accepted = [x for gold in (example.answer, *example.alternatives) for x in readings(gold)]
    options = example.options or found_in(example.question)
    if right := _right_label(example, options):
      if (chosen := _label_in(answer, options)) is None:
        accepted.append(options[right])
      elif chosen == right:  # Whatever follows the label must not hedge.
        accepted += [right, f"{right}) {options[right]}"]
      elif chosen not in example.alternatives:
        return Grade(0)
    elif options and (needed := several_labels(example.answer, options)):
      given = several_labels(re.sub(r"\\(?:text|math)\w*|\\[,; ]", "", answer), options)
      # A question that lists its options itself may ask for their order.
      is_set = example.options or (needed == sorted(needed) and len(needed) < len(options))
      if given or example.options:
        return Grade(sorted(given) == sorted(needed) if is_set else given == needed)
    grades = []
    for gold in accepted:
      grades.append(compare(answer, gold, self.tolerance))
      if grades[-1]:
        return grades[-1]
    return next((grade for grade in grades if grade.status != "wrong"), Grade(0))

  def extract(self, response: Response) -> str | None:
    """Returns the final answer that is graded, or None if the response has none."""
    text = response.text if self.after is None else [*response.text.split(self.after), ""][1]
    return extract_answer(text, self.answer_format, response.finish)

  def can_grade(self, example: Example) -> bool:
    """Returns whether a response that gave the gold answer in this format would be graded right."""
    for gold in readings(example.answer):
      if self.answer_format == "last-number":
        number = split_unit(normalise(gold))[0]
        if as_number(gold) is not None or rational(number) is not None:
          return True
      elif self(example, Response((self.after or "") + written_as(gold, self.answer_format))):
        return True
    return False

  def gold_response(self, example: Example) -> str | None:
    """Returns a response that gives the example's answer, or None if it has none."""
    if not (found := readings(example.answer)):
      return None
    return (self.after or "") + written_as(found[0], self.answer_format)

  def reference_response(self, example: Example) -> str | None:
    """Returns a response that ends as the example's solution does, if that states an answer."""
    stated = stated_answer(example.solution or "")
    return self.gold_response(Example("", stated)) if stated else None


def verifier_in(reward: object) -> CorrectAnswer | None:
  """Returns the reward if it is a `CorrectAnswer`, or the first one in a list of rewards."""
  return next((x for x in parts_of(reward) if isinstance(x, CorrectAnswer)), None)


def answer_key(answer: str) -> str:
  """Returns a key that answers share if they differ only in notation or are the same fraction."""
  text = normalise(answer[:MAX_CHARACTERS])
  value = rational(text)
  return (
    re.sub("[ ~]", "", text) if value is None else f"={value.numerator:x}/{value.denominator:x}"
  )


def compare(answer: str, gold: str, tolerance: float = 0.0) -> Grade:
  """Grades an answer against the gold one, within a relative `tolerance`.

  Plain numbers and identical texts are compared in this process. Anything else goes to a worker
  process, where sympy runs under limits on time and memory.
  """
  try:
    return _compared(answer, gold, tolerance)
  except WorkerLost:  # It is raised so that it is not cached.
    return Grade(0, "error")


@functools.lru_cache(maxsize=8192)
def _compared(answer: str, gold: str, tolerance: float) -> Grade:
  if max(len(answer), len(gold)) > MAX_CHARACTERS:
    return Grade(0)
  prices = [_PRICE.fullmatch(answer), _PRICE.fullmatch(gold)]
  answer, gold = normalise(answer), normalise(gold)
  if prices[0] and prices[1] and prices[0][2] != prices[1][2]:
    return Grade(0)
  if not answer or not gold or answer == gold:
    return Grade(bool(answer) and answer == gold)
  # 3/4/2020 and 2020-03-04 are dates, not arithmetic.
  value, wanted = rational(answer), None if re.search(r"\d[-/]\d+[-/]", gold) else rational(gold)
  if value is not None and wanted is not None:
    return Grade(abs(value - wanted) <= exact(repr(float(tolerance))) * abs(wanted))
  answer, gold = _with_currency(answer, prices[0], gold), _with_currency(gold, prices[1], answer)
  status, same = _POOL.call("equivalent", answer, gold, tolerance)
  if status == "lost":
    raise WorkerLost
  return Grade(same) if status == "ok" else Grade(0, failure_status(status))


def _with_currency(text: str, price: re.Match[str] | None, other: str) -> str:
  """Turns a price's sign into a unit if the other side has one, so that $5 is not 5 cents."""
  unit = split_unit(other)[1] if price else None
  return f"{text}~{_CURRENCIES[price[2]]}" if price and unit and unit.bases else text


def _right_label(example: Example, options: Options) -> str | None:
  """Returns the label of the one right option, whether the gold is that label or its text."""
  if example.answer in options:
    return example.answer
  if example.options or not options:  # A file's reader has made its answers labels.
    return None
  key = answer_key(example.answer)
  labels = [label for label, text in options.items() if key and answer_key(text) == key]
  return labels[0] if len(labels) == 1 else None


def _label_in(answer: str, options: Options) -> str | None:
  """Returns the label that an answer starts with. A label wins over an option of the same text."""
  if not (found := _LABEL.match(_LEAD_IN.sub("", text := normalise(answer[:100])))):
    return None
  if text.strip("()") not in options and text in map(normalise, options.values()):
    return None
  return next((x for x in (found[1], found[1].upper()) if x in options), None)


@dataclasses.dataclass(slots=True)
class PartialCredit:
  """Rewards the number after the last marker: 1 if it is right, and a little if it is wrong."""

  answer_format: AnswerFormat = "####"
  wrong_number: Probability = 0.2

  def __call__(self, example: Example, response: Response) -> dict[str, float]:
    _, marker, rest = after_thought(response.text).rpartition(self.answer_format)
    is_whole = response.finish != "length" or rest.endswith("\n")
    return credit(as_number(rest) if marker and is_whole else None, example, self.wrong_number)

  def can_grade(self, example: Example) -> bool:
    return as_number(example.answer) is not None

  def gold_response(self, example: Example) -> str | None:
    """Returns a response that gives the example's answer, or None if it has none."""
    return None if is_missing(example.answer) else f"{self.answer_format} {example.answer}"

  def reference_response(self, example: Example) -> str | None:
    """Returns a response that ends as the example's solution does, if that states an answer."""
    return self.gold_response(Example("", stated_answer(example.solution or "") or ""))


def credit(value: Fraction | None, example: Example, wrong_number: float) -> dict[str, float]:
  """Scores 1 within 0.01 of the answer, `wrong_number` for another number, and 0 for no number."""
  gold = as_number(example.answer)
  right = value is not None and gold is not None and abs(value - gold) <= _NEAR
  return {"correct": float(right), "number": wrong_number * (value is not None and not right)}
