"""Samples until the answer is settled, then redraws the best solution from its suspect step."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path

from rl4reason.consistency import stopping
from rl4reason.consistency.analysis import Analysis, Consistency
from rl4reason.data.example import Example
from rl4reason.evaluation.run import (
  EvalConfig,
  generators_of,
  problems_of,
  resolve,
  stored_responses,
)
from rl4reason.rewards.answers import CorrectAnswer
from rl4reason.rollouts.responses import Response
from rl4reason.runtime import settings
from rl4reason.runtime.files import PathLike
from rl4reason.sampling.generator import Generator

_GO_ON = "\n\nGo on from this start of a solution, without repeating it:\n\n"
_QUESTIONS_AT_ONCE = 32


def solve(
  config: EvalConfig, judge: Consistency, stop: str, repairs: int, workdir: PathLike | None
) -> Path:
  """Stores the responses, or those that are missing, and returns their workdir."""
  settings.check(config)
  problems = problems_of(config)
  config = dataclasses.replace(config, reward=CorrectAnswer(judge.answer_format))
  if judge.domain == "proof":  # A proof has no final answer to ask for.
    config.prompt = dataclasses.replace(config.prompt, instruction=str(config.prompt.instruction))
  config = resolve(config, [problem.example for problem in problems], workdir)
  verifier = config.reward
  assert isinstance(verifier, CorrectAnswer)
  judge = dataclasses.replace(judge, answer_format=verifier.answer_format)
  more = {
    "kind": "consistency",
    "judge": settings.describe(judge),
    "stop": stop,
    "repairs": repairs,
  }

  def sampled(start: int) -> Iterator[list[Response]]:
    return _Solver(config, judge, stop, repairs).solve([x.example for x in problems], start)

  with stored_responses(config, problems, more, sampled, workdir) as folder:
    return folder.path


class _Solver:
  """Samples up to `config.k` solutions to each question, and then any repairs."""

  def __init__(self, config: EvalConfig, judge: Consistency, stop: str, repairs: int) -> None:
    self._config, self._judge, self._stop, self._repairs = config, judge, stop, repairs
    self._with_prefill: Callable[[str], Generator] = generators_of(config)

  def solve(self, examples: Sequence[Example], start: int = 0) -> Iterator[list[Response]]:
    """Yields each example's responses from `start` on. The samples do not depend on `start`."""
    for first in range(start - start % _QUESTIONS_AT_ONCE, len(examples), _QUESTIONS_AT_ONCE):
      part = examples[first : first + _QUESTIONS_AT_ONCE]
      for place, (example, drawn) in enumerate(
        zip(part, self._drawn(part, first), strict=True), first
      ):
        if place >= start:
          yield self._repaired(example, drawn, place)

  def _drawn(self, examples: Sequence[Example], first: int) -> list[list[Response]]:
    generator, most = self._with_prefill(""), self._config.k
    drawn: list[list[Response]] = [[] for _ in examples]
    unsettled, count = list(range(len(examples))), min(most, stopping.FEWEST[self._stop] or most)
    for turn in itertools.count():
      stream = generator.generate([examples[i] for i in unsettled], count, self._seed(first, turn))
      for i, more in zip(list(unsettled), stream, strict=True):
        drawn[i] += more
        kinds = self._kinds(examples[i], drawn[i])
        if not more or len(kinds) >= most or stopping.RULES[self._stop](kinds, most):
          unsettled.remove(i)
          drawn[i] = drawn[i][stopping.voters(self._stop, kinds)]
      if not unsettled:
        break
      count = 1
    return drawn

  def _repaired(self, example: Example, drawn: list[Response], place: int) -> list[Response]:
    """Adds solutions that are resampled from the best one's first suspect step.

    A repair is judged like any other solution. The texts of two solutions are never spliced.
    """
    for turn in range(self._repairs):
      found = self._analysis(example, drawn)
      if found.best is None or (step := found.readings[found.best].first_suspect) is None:
        break
      kept = drawn[found.best].text[: found.readings[found.best].steps[step].start]
      drawn = drawn + self._continued(example, kept, self._seed("repair", place, turn))
    return drawn

  def _continued(self, example: Example, kept: str, seed: int) -> list[Response]:
    if not (self._config.server.url and self._config.prompt.template == "chat" and kept):
      return next(self._with_prefill(kept).generate([example], 1, seed))
    # A chat endpoint takes no prefill.
    asked = dataclasses.replace(example, question=example.question + _GO_ON + kept)
    found = next(self._with_prefill("").generate([asked], 1, seed))
    return [dataclasses.replace(x, text=kept + x.text) for x in found]

  def _analysis(self, example: Example, responses: Sequence[Response]) -> Analysis:
    return self._judge.analyse_responses(example.question, responses)

  def _kinds(self, example: Example, responses: Sequence[Response]) -> list[Hashable | None]:
    """Returns the class of each answer. Stopping needs no more, so the checker is not asked."""
    judge = dataclasses.replace(self._judge, checker=None)
    return [x.kind for x in judge.analyse_responses(example.question, responses).readings]

  def _seed(self, *parts: object) -> int:
    return int(settings.digest([self._config.seed, *parts]), 16) % 2**31
