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
from rl4reason.rewards.answers import AnswerFormat, extract_answer
from rl4reason.rewards.pool import GraderPool
from rl4reason.rewards.scoring import Grade
from rl4reason.runtime.errors import UserError, suggest
from rl4reason.runtime.sandbox import sandbox_prefix
from rl4reason.runtime.settings import Count
from rl4reason.sampling.responses import Response

# Item i is drawn from seed + i, so the two splits must lie far apart.
_SEEDS = {"train": 0, "test": 2**30}


@dataclasses.dataclass(slots=True)
class ReasoningGym:
  """`train` and `test` give the examples, and the object itself is their reward."""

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
    answer = extract_answer(response.text, self.answer_format)
    return Grade(0, "no_answer") if answer is None else self._score(example, answer)

  def can_grade(self, example: Example) -> bool:
    """Some data sets have no gold answer, only a checker."""
    return self._score(example, example.answer or "0").status not in ("timeout", "error")

  def _score(self, example: Example, answer: str) -> Grade:
    place = example.extra["seed"], example.extra["index"]
    settings = json.dumps(dict(self.settings))
    status, value = _pool().call("score", self.name, settings, *place, answer)
    if status == "ok" and value is None:
      raise UserError(
        f"reasoning-gym's grader for {self.name} runs answers as Python, so it needs a sandbox. "
        "Install bubblewrap (apt install bubblewrap)."
      )
    return Grade(value) if status == "ok" else Grade(0, status)

  def _examples(self, split: str, size: int) -> Iterator[Example]:
    if not importlib.util.find_spec("reasoning_gym"):
      raise UserError("reasoning-gym is not installed. In the checkout: pip install -e '.[gym]'")
    import reasoning_gym

    if self.name not in (known := reasoning_gym.factory.DATASETS):
      raise UserError(f"reasoning-gym has no data set '{self.name}'. {suggest(self.name, known)}")
    seed = _SEEDS[split]
    try:
      dataset = reasoning_gym.create_dataset(self.name, seed=seed, size=size, **self.settings)
    except (TypeError, ValueError, AssertionError) as error:
      raise UserError(f"reasoning-gym refused the settings of {self.name}: {error}") from None
    for index, entry in enumerate(dataset):
      yield Example(
        entry["question"],
        "" if entry["answer"] is None else str(entry["answer"]),
        extra={"seed": seed, "index": index, "metadata": entry["metadata"]},
        origin=f"reasoning-gym's {self.name}, {split} problem {index + 1}",
      )


@functools.cache
def _pool() -> GraderPool:
  spec: Any = importlib.util.find_spec("reasoning_gym")
  packages = [os.fspath(Path(spec.origin).parents[1]), os.fspath(Path(__file__).parents[1])]
  return GraderPool("rl4reason.tasks.gym_grader", sandbox=sandbox_prefix(packages) or ())
