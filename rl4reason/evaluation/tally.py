"""Grades stored generations, keeping of each problem only what the metrics need."""

import collections
import dataclasses
import logging
from collections.abc import Iterable

import numpy as np

from rl4reason.evaluation.estimators import NO_ANSWER, RIGHT
from rl4reason.evaluation.stored import Generations
from rl4reason.rewards.answers import CorrectAnswer, answer_key
from rl4reason.rewards.consistency.analysis import AnswerRule, Consistency
from rl4reason.rewards.pool import WORKERS
from rl4reason.runtime.errors import UserError, abridge
from rl4reason.runtime.threads import in_parallel

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
  key: str  # The same wherever the question occurs.
  label: str
  benchmark: str
  out_of_domain: bool
  level: int | float | str | None
  subject: str | None
  votes: np.ndarray  # One a sample; see `estimators`.
  events: collections.Counter[str]  # Grades' statuses, and why responses ended.
  picked: dict[str, float]  # What an answer rule earns, by its name.

  @property
  def right(self) -> int:
    return int((self.votes == RIGHT).sum())


@dataclasses.dataclass(frozen=True)
class Tally:
  problems: list[Problem]
  left_out: dict[str, int]


def tally(
  rows: Iterable[Generations], reward: CorrectAnswer, rule: AnswerRule | None = None
) -> Tally:
  """Problems that cannot be graded or have no responses are left out, counted and shown."""

  def graded(row: Generations) -> tuple[Generations, Problem | str]:
    if not reward.can_grade(row.example):
      return row, "ungradable_answer"
    return row, _problem(row, reward, rule) if row.responses else "no_responses"

  problems, faults = [], {"ungradable_answer": list[str](), "no_responses": []}
  for row, result in in_parallel(graded, rows, WORKERS):
    if isinstance(result, str):
      faults[result].append(str(row.example))
    else:
      problems.append(result)
  wordings = (
    "a gold answer that cannot be graded",
    "no responses (too long, or refused by the server)",
  )
  messages = [
    f"{len(names)} problem(s) have {wording}: {abridge(names, 2)}."
    for names, wording in zip(faults.values(), wordings, strict=True)
    if names
  ]
  if not problems:
    raise UserError(" ".join(["There is nothing to grade.", *messages]))
  for message in messages:
    _log.warning("%s They are left out.", message)
  return Tally(problems, {fault: len(names) for fault, names in faults.items()})


def _problem(row: Generations, reward: CorrectAnswer, rule: AnswerRule | None) -> Problem:
  example, votes = row.example, []
  events: collections.Counter[str] = collections.Counter()
  wrong: dict[str, int] = {}
  for response in row.responses:
    grade = reward(example, response)
    events.update([grade.status, str(response.finish)])
    events["unfinished"] += response.finish == "length" and not grade
    if grade or (answer := reward.extract(response)) is None:
      votes.append(RIGHT if grade else NO_ANSWER)
    else:
      votes.append(wrong.setdefault(answer_key(answer), NO_ANSWER + 1 + len(wrong)))
  return Problem(
    example.fingerprint(),
    example.question[:120],
    row.benchmark,
    row.out_of_domain,
    example.level,
    example.subject,
    np.array(votes, np.int32),
    events,
    {rule: _credit(row, votes, Consistency(reward.answer_format, rule))} if rule else {},
  )


def _credit(row: Generations, votes: list[int], judge: Consistency) -> float:
  """Ties are split evenly."""
  found = judge.analyse_responses(row.example.question, row.responses)
  right = {x.kind for x, vote in zip(found.readings, votes, strict=True) if vote == RIGHT}
  return len(right.intersection(found.leaders)) / max(1, len(found.leaders))
