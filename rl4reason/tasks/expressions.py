"""Generated word problems of one and two steps, to be answered with an expression.

Half of them mention a number that does not matter. The model says what to calculate, and the
grader calculates it.
"""

import dataclasses
import itertools
import random
import re
from collections import Counter
from collections.abc import Sequence

from rl4reason.data.example import Example
from rl4reason.rewards.numbers import as_number, calculate
from rl4reason.rewards.scoring import Grade
from rl4reason.rollouts.responses import Response
from rl4reason.runtime.settings import NonNegative
from rl4reason.tasks.expression_templates import DISTRACTIONS, TEMPLATES
from rl4reason.tasks.word_problems import NAMES, THINGS, Split

_OPERATORS = str.maketrans("x\u00d7\u00f7", "**/")
_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_SIZES = {"train": 4096, "dev": 256, "test": 256}


@dataclasses.dataclass(slots=True)
class ExpressionAnswer:
  """Rewards a response that opens with arithmetic whose value is the answer.

  The expression ends with its line, or at an equals sign. It is parsed, and never run.

  Attributes:
    numbers_weight: the most that an expression earns, right or wrong, for its choice of numbers.
      It earns the overlap between its numbers and those of the example's solution.
  """

  numbers_weight: NonNegative = 0.5

  def __call__(self, example: Example, response: Response) -> dict[str, float]:
    expression, *rest = re.split(r"[=\n]", response.text.lstrip(), maxsplit=1)
    value = calculate(expression.translate(_OPERATORS))
    if value is None or (response.finish == "length" and not rest):
      return {"correct": Grade(0, "no_answer"), "numbers": 0.0}
    used, needed = (Counter(_NUMBER.findall(x)) for x in (expression, example.solution or ""))
    overlap = (used & needed).total() / (used | needed).total()
    return {
      "correct": Grade(value == as_number(example.answer)),
      "numbers": self.numbers_weight * overlap,
    }

  def can_grade(self, example: Example) -> bool:
    """Returns whether the example's answer is a number."""
    return as_number(example.answer) is not None

  def gold_response(self, example: Example) -> str | None:
    """Returns a response that gives the example's answer, or None if that is no number."""
    return None if (gold := as_number(example.answer)) is None else str(gold)

  def reference_response(self, example: Example) -> str | None:
    """Returns the example's solution, if that is an expression."""
    return None if calculate(example.solution or "") is None else example.solution


def expressions(split: Split) -> list[Example]:
  """Returns a fixed set of problems. Every template and every distraction is in one split only.

  An example's solution is its expression, such as "45 - 17", and its answer is that value.
  """
  rng, examples = random.Random(split), dict[str, Example]()
  templates = [(form, x) for form, texts in TEMPLATES.items() for x in _share_of(texts, split)]
  distractions = _share_of(DISTRACTIONS, split)
  for form, template in itertools.cycle(templates):
    if len(examples) == _SIZES[split]:
      break
    numbers, expression, answer = _draw_numbers(form, rng)
    sentences, is_distracted = re.split(r"(?<=\.) ", template), rng.random() < 0.5
    if is_distracted:
      sentences.insert(rng.randrange(len(sentences)), rng.choice(distractions))
    words = dict(zip("nmotu", rng.sample(NAMES, 3) + rng.sample(THINGS, 2), strict=True))
    question = " ".join(sentences).format(**numbers, **words)
    steps = "two steps" if "c" in form else "one step"
    example = Example(
      question,
      str(answer),
      expression,
      subject=steps + (", with a distraction" if is_distracted else ""),
      extra={"template": template},
      origin=f"expressions:{split}, problem {len(examples) + 1}",
    )
    examples.setdefault(question, example)
  return list(examples.values())


def _share_of(texts: Sequence[str], split: Split) -> list[str]:
  """Returns a split's texts. Of every six, one is for testing and one for development."""
  return [x for i, x in enumerate(texts) if {2: "test", 4: "dev"}.get(i % 6, "train") == split]


def _draw_numbers(form: str, rng: random.Random) -> tuple[dict[str, int], str, int]:
  """Returns numbers for a form such as "a - b", the expression with them, and its value.

  The value is a positive whole number, and differs from every number in the question.
  """
  while True:
    numbers = dict(zip("abcd", rng.sample(range(3, 100), 4), strict=True))
    if "*" in form or "/" in form:
      numbers["b"] = rng.randint(3, 12)
    if "/" in form:
      numbers["a"] = numbers["b"] * rng.randint(3, 20)
    expression = " ".join(str(numbers.get(x, x)) for x in form.split())
    first_step, value = calculate(" ".join(expression.split()[:3])), calculate(expression)
    assert first_step is not None and value is not None
    if min(first_step, value) > 0 and len({*numbers.values(), value}) == 5:
      return numbers, expression, int(value)
