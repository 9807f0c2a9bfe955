"""Any data set of reasoning-gym as a task."""

import dataclasses
import functools
import importlib.util
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rl4reason.data.example import Example
from rl4reason.rewards.extraction import AnswerFormat, extract_answer, written_as
from rl4reason.rewards.pool import GraderPool, Status, failure_status
from rl4reason.rewards.scoring import Grade
from rl4reason.rollouts.responses import Response
from rl4reason.runtime.errors import UserError, suggest
from rl4reason.runtime.settings import Count
from rl4reason.sandbox.programs import sandbox_obstacle, sandbox_prefix

# Item i is drawn from seed + i, so the two splits must lie far apart.
_SEEDS = {"train": 0, "test": 2**30}
_SECONDS = 10.0  # Covers drawing the problem too, which for some puzzles is a search.


@dataclasses.dataclass(slots=True)
class ReasoningGym:
  """A data set of reasoning-gym. `train` and `test` give its examples, and it is their reward."""

  name: str
  settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # The data set's own.
  train_size: Count = 4096
  test_size: Count = 256
  answer_format: AnswerFormat = "<answer>"

  concurrent = True

  def train(self) -> list[Example]:
    return list(self._examples("train", self.train_size))

  def test(self) -> list[Example]:
    return list(self._examples("test", self.test_size))

  def __call__(self, example: Example, response: Response) -> Grade:
    answer = extract_answer(response.text, self.answer_format, response.finish)
    return Grade(0, "no_answer") if answer is None else self._score(example, answer)

  def can_grade(self, example: Example) -> bool:
    """Checks that the gold answer scores 1. Without a gold answer, the grader must only run."""
    return self._score(example, example.answer or "0") >= 1 or not example.answer

  def gold_response(self, example: Example) -> str | None:
    """Returns a response that gives the example's answer, or None if it has none."""
    return written_as(example.answer, self.answer_format) if example.answer else None

  def _score(self, example: Example, answer: str) -> Grade:
    status, value = self._call("score", example.extra["seed"], example.extra["index"], answer)
    if status == "ok" and value is None:
      raise UserError(
        f"reasoning-gym's grader for {self.name} runs answers as Python, so it needs a sandbox. "
        + (sandbox_obstacle() or "Install bubblewrap (apt install bubblewrap).")
      )
    return Grade(value) if status == "ok" else Grade(0, failure_status(status))

  def _examples(self, split: str, size: int) -> Iterator[Example]:
    """Generates problems in the workers, whose fixed hash seed keeps the order of sets stable."""
    if self.name not in (known := _pool().call("names")[1]):
      raise UserError(f"reasoning-gym has no data set '{self.name}'. {suggest(self.name, known)}")
    for index in range(size):
      status, entry = self._call("problem", _SEEDS[split], index)
      if status != "ok":
        raise UserError(f"reasoning-gym refused to draw {self.name} ({status}: {entry}).")
      question, answer, metadata = entry
      yield Example(
        question,
        answer,
        extra={"seed": _SEEDS[split], "index": index, "metadata": metadata},
        origin=f"reasoning-gym's {self.name}, {split} problem {index + 1}",
      )

  def _call(self, function: str, *args: Any) -> tuple[Status, Any]:
    return _pool().call(function, self.name, json.dumps(dict(self.settings)), *args)


@functools.cache
def _pool() -> GraderPool:
  if not (spec := importlib.util.find_spec("reasoning_gym")):
    raise UserError("reasoning-gym is not installed. In the checkout: pip install -e '.[gym]'")
  packages = [Path(spec.origin or "").parents[1], Path(__file__).parents[1]]
  sandbox = sandbox_prefix(map(os.fspath, packages)) or ()
  return GraderPool("rl4reason.tasks.gym_grader", seconds=_SECONDS, sandbox=sandbox)
