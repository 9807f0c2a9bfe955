"""Finds a response's final answer, and grades it against the gold one."""

import dataclasses
import functools
import re
from typing import Annotated

from rl4reason.data.boxes import last_boxed
from rl4reason.data.example import Example
from rl4reason.rewards.arithmetic import MAX_CHARACTERS, exact
from rl4reason.rewards.maths.notation import normalise, rational
from rl4reason.rewards.numbers import as_number, last_number
from rl4reason.rewards.pool import GraderPool
from rl4reason.rewards.scoring import Grade
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.settings import NonNegative, Rule
from rl4reason.sampling.responses import Response

AnswerFormat = Annotated[str, Rule("not blank", lambda text: bool(text.strip()))]

_LABEL = re.compile(r"[(~]*(\w)~?(?:$|\)|[.:][ ~])")
_POOL = GraderPool("rl4reason.rewards.maths.comparison")


@dataclasses.dataclass(slots=True)
class CorrectAnswer:
  """Reward 1 if the response's final answer denotes the same thing as the example's, else 0."""

  answer_format: AnswerFormat = "boxed"  # See `extract_answer`.
  tolerance: NonNegative = 0.0  # The share of the gold value by which a number may be off.
  after: AnswerFormat | None = None  # Grades only what follows this, such as "</think>".

  concurrent = True

  def __call__(self, example: Example, response: Response) -> Grade:
    text = response.text if self.after is None else [*response.text.split(self.after), ""][1]
    answer = extract_answer(text, self.answer_format)
    if answer is None:
      return Grade(0, "no_answer")
    grades = []
    for gold in _accepted(example, answer):
      grades.append(compare(answer, gold, self.tolerance))
      if grades[-1]:
        return grades[-1]
    return next((grade for grade in grades if grade.status != "wrong"), Grade(0))

  def can_grade(self, example: Example) -> bool:
    """Whether a response that gave the gold answer in this format would be graded right."""
    form, gold = self.answer_format, example.answer
    if form == "last-number":
      return as_number(gold) is not None or rational(normalise(gold[:MAX_CHARACTERS])) is not None
    written = f"\\boxed{{{gold}}}" if form == "boxed" else form + gold + _closing_tag(form)
    return bool(self(example, Response((self.after or "") + written)))


def extract_answer(text: str, answer_format: str) -> str | None:
  """The final answer, or None.

  "boxed" takes the last box, and "last-number" the last number. Any other format is a marker:
  a tag such as "<answer>" takes what its last pair holds, and text such as "####" takes the line
  that follows its last use.
  """
  if answer_format == "boxed":
    return last_boxed(text)
  if answer_format == "last-number":
    return last_number(text)
  if re.fullmatch(r"(?i)\\?box(ed)?(\{\})?|last[-_ ]?number", answer_format):
    raise UserError(f"'{answer_format}' would be a marker. Did you mean boxed or last-number?")
  _, marker, after = text.rpartition(answer_format)
  answer, end, _ = after.lstrip(" \t\r\n*").partition(_closing_tag(answer_format) or "\n")
  if not marker or (_closing_tag(answer_format) and not end):
    return None
  return answer.strip() or None


def marker_of(reward: object) -> str | None:
  """The text that announces the answer to `reward`, if it has such an `answer_format`."""
  form = getattr(reward, "answer_format", None)
  return None if form in ("boxed", "last-number") else form


def answer_key(answer: str) -> str:
  """The same text for answers that differ only in notation, or are the same rational number."""
  text = normalise(answer[:MAX_CHARACTERS])
  value = rational(text)
  return (
    re.sub("[ ~]", "", text) if value is None else f"={value.numerator:x}/{value.denominator:x}"
  )


@functools.lru_cache(maxsize=8192)
def compare(answer: str, gold: str, tolerance: float = 0.0) -> Grade:
  """Plain numbers and identical texts are settled here; the rest goes to a worker."""
  if max(len(answer), len(gold)) > MAX_CHARACTERS:
    return Grade(0)
  answer, gold = normalise(answer), normalise(gold)
  if not answer or not gold or answer == gold:
    return Grade(bool(answer) and answer == gold)
  # 3/4/2020 and 2020-03-04 are dates, not arithmetic.
  value, wanted = rational(answer), None if re.search(r"\d[-/]\d+[-/]", gold) else rational(gold)
  if value is not None and wanted is not None:
    return Grade(abs(value - wanted) <= exact(repr(float(tolerance))) * abs(wanted))
  status, same = _POOL.call("equivalent", answer, gold, tolerance)
  return Grade(same) if status == "ok" else Grade(0, status)


def _accepted(example: Example, answer: str) -> list[str]:
  """The gold answers. An option's own text will do, unless the answer starts with a label."""
  golds, options = [example.answer, *example.alternatives], example.options or {}
  if example.answer not in options:
    return golds
  text, label = options[example.answer], _LABEL.match(normalise(answer[:100]))
  return [*golds, f"{example.answer}) {text}" if label and label[1] in options else text]


def _closing_tag(marker: str) -> str:
  return f"</{marker[1:]}" if re.fullmatch(r"<\w+>", marker) else ""
