"""Reasoning as a Python function, which is run in the sandbox for its answer."""

import contextlib
import dataclasses
import functools
import re
from fractions import Fraction

from rl4reason.data.example import Example
from rl4reason.rewards.answers import credit
from rl4reason.rewards.numbers import as_number
from rl4reason.rewards.scoring import Grade
from rl4reason.rollouts.responses import Response
from rl4reason.runtime.settings import Probability
from rl4reason.sandbox.programs import Sandbox

_HEADER = "def solution():"
_RESULTS_KEPT = 2**15


@dataclasses.dataclass(slots=True)
class ProgramAnswer:
  """Runs a response's `solution()`, or its bare body, and scores the result as `PartialCredit`."""

  wrong_number: Probability = 0.2
  sandbox: Sandbox = dataclasses.field(default_factory=Sandbox)

  concurrent = True

  def __call__(self, example: Example, response: Response) -> dict[str, float]:
    try:
      value = _result(_Program(_script(response.text), repr(self.sandbox), self.sandbox))
    except _NoResult as cause:
      return {"correct": Grade(0, str(cause))}
    return credit(value, example, self.wrong_number)

  def can_grade(self, example: Example) -> bool:
    self.sandbox.check()
    return as_number(example.answer) is not None

  def gold_response(self, example: Example) -> str | None:
    """Returns a program that gives the example's answer, or None if that is no number."""
    gold = as_number(example.answer)
    return None if gold is None else f"{_HEADER}\n  return {gold}"

  def reference_response(self, example: Example) -> str | None:
    """Returns the example's solution, if that is a program."""
    return example.solution if re.search(r"(?m)^\s+return ", example.solution or "") else None


class _NoResult(Exception):
  """A program timed out, or never began. The message is the status of its run."""


@dataclasses.dataclass(frozen=True)
class _Program:
  """A script with its sandbox. Two are equal if their scripts and the sandboxes' settings are."""

  script: str
  settings: str
  sandbox: Sandbox = dataclasses.field(compare=False)


@functools.lru_cache(_RESULTS_KEPT)
def _result(program: _Program) -> Fraction | None:
  """Runs a program, and returns the number that it prints last, or None if it fails.

  Samples often repeat a program, and starting Python takes longer than sampling a short one, so
  results are cached. A time-out may be due to a busy machine, so it is raised and not cached.
  """
  # The program never sees the gold answer, so it gains nothing by writing the output itself.
  run = program.sandbox.run(program.script)
  if run.status in ("timeout", "error"):
    raise _NoResult(run.status)
  if run.status == "ok":
    with contextlib.suppress(ValueError, OverflowError):  # No number, NaN or infinity.
      return Fraction(repr(float(run.output.rstrip().rpartition("\n")[2])))
  return None


def _script(response: str) -> str:
  """Builds a script from the function up to its first blank line, which prints its result last."""
  _, header, body = response.partition(_HEADER)
  function = re.split(r"\n\s*\n|\n```", (body if header else response).lstrip("\n"))[0]
  # Importing sympy takes much of the time limit.
  imports = "import math, sympy" if "sympy" in function else "import math"
  joint = "" if header and not body.startswith("\n") else "\n"
  return f"{imports}\n{_HEADER}{joint}{function}\nprint('\\n', float(solution()))\n"
