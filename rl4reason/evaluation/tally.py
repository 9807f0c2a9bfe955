"""Grades stored generations, keeping of each problem only what the metrics need."""

import collections
import dataclasses
import functools
import logging
from collections.abc import Iterable
from typing import Any

import numpy as np

from rl4reason.consistency.analysis import AnswerRule, Consistency
from rl4reason.evaluation.estimators import FAILED, NO_ANSWER, RIGHT, pass_at_k
from rl4reason.evaluation.stored import Generations, have_failed
from rl4reason.rewards.answers import CorrectAnswer, answer_key
from rl4reason.rewards.pool import WORKERS
from rl4reason.runtime.defaults import is_auto
from rl4reason.runtime.errors import UserError, abridge
from rl4reason.runtime.threads import in_parallel

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
  """The grades of one problem's samples, without their text."""

  key: str  # The same wherever the question occurs.
  label: str
  benchmark: str
  out_of_domain: bool
  level: int | float | str | None
  subject: str | None
  all_votes: np.ndarray  # One a sample; see `estimators`.
  events: collections.Counter[str]  # Grades' statuses, and why responses ended.
  picked: dict[str, float]  # What an answer rule earns, by its name.
  # The mean `reward` and its terms, if the problem was scored when it was sampled. Its wrong
  # answers are then not told apart, and without `has_verdicts` none is known to be right.
  rewards: dict[str, float] | None = None
  has_verdicts: bool = True

  @functools.cached_property
  def votes(self) -> np.ndarray:
    """The votes of the samples that were graded."""
    return self.all_votes[self.all_votes != FAILED]

  def pass_curve(self) -> np.ndarray:
    """Returns pass@k for each k up to the number of samples. It ends level if some had no grade."""
    curve = pass_at_k(len(self.votes), int((self.votes == RIGHT).sum()))
    return np.concatenate([curve, curve[-1:].repeat(len(self.all_votes) - len(curve))])


@dataclasses.dataclass(frozen=True)
class Tally:
  """The graded problems, and the number of rows that were left out for each reason."""

  problems: list[Problem]
  left_out: dict[str, int]


def tally(
  rows: Iterable[Generations], reward: CorrectAnswer, rule: AnswerRule | None = None
) -> Tally:
  """Grades rows with `reward`, but takes a row's stored scores unless `reward` chose a format.

  Problems that cannot be graded or have no responses are left out, counted and shown.
  """

  def graded(row: Generations) -> tuple[Generations, Problem | str]:
    return row, grade_row(row, reward, rule)

  problems, faults = [], {"ungradable_answer": list[str](), "no_responses": [], "grader_failed": []}
  for row, result in in_parallel(graded, rows, WORKERS):
    if isinstance(result, str):
      faults[result].append(str(row.example))
    else:
      problems.append(result)
  wordings = (
    "a gold answer that cannot be graded",
    "no responses (too long, or refused by the server)",
    "no response on which the grader did not fail",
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
  return Tally(problems, {k: len(x) for k, x in faults.items() if x or k != "grader_failed"})


def grade_row(
  row: Generations, reward: CorrectAnswer, rule: AnswerRule | None = None
) -> Problem | str:
  """Returns one graded problem, or else "ungradable_answer", "no_responses" or "grader_failed"."""
  scores = row.scores if is_auto(reward.answer_format) else None
  if scores is not None and rule:
    raise UserError("An answer rule needs final answers. Choose their --answer-format.")
  if scores:
    return "grader_failed" if all(have_failed(scores)) else _as_scored(row, scores)
  if scores is None and not reward.can_grade(row.example):
    return "ungradable_answer"
  if not row.responses:
    return "no_responses"
  if scores is not None:
    return "ungradable_answer"
  return problem if len((problem := _problem(row, reward, rule)).votes) else "grader_failed"


def _as_scored(row: Generations, scores: dict[str, Any]) -> Problem:
  correct = scores["correct"] or [False] * len(row.responses)
  events = collections.Counter(str(response.finish) for response in row.responses)
  events.update({status: scores[status] for status in ("timeout", "error")})
  pairs = zip(row.responses, correct, strict=True)
  events["unfinished"] = sum(x.finish == "length" and not is_right for x, is_right in pairs)
  is_graded, terms = ~np.array(have_failed(scores)), {"reward": scores["rewards"]} | scores["terms"]
  means = {name: float(np.mean(x, where=is_graded)) for name, x in terms.items()}
  votes = np.where(is_graded, np.where(correct, RIGHT, NO_ANSWER), FAILED)
  problem = _described(row, votes.tolist(), events)
  return dataclasses.replace(problem, rewards=means, has_verdicts=scores["correct"] is not None)


def _problem(row: Generations, reward: CorrectAnswer, rule: AnswerRule | None) -> Problem:
  example, votes = row.example, []
  events: collections.Counter[str] = collections.Counter()
  wrong: dict[str, int] = {}
  for response in row.responses:
    grade = reward(example, response)
    events.update([grade.status, str(response.finish)])
    events["unfinished"] += response.finish == "length" and not grade
    if grade.status == "error":
      votes.append(FAILED)
    elif grade or (answer := reward.extract(response)) is None:
      votes.append(RIGHT if grade else NO_ANSWER)
    else:
      votes.append(wrong.setdefault(answer_key(answer), NO_ANSWER + 1 + len(wrong)))
  picked: dict[str, float] = (
    {rule: _credit(row, votes, Consistency(reward.answer_format, rule))} if rule else {}
  )
  return dataclasses.replace(_described(row, votes, events), picked=picked)


def _described(row: Generations, votes: list[int], events: collections.Counter[str]) -> Problem:
  example = row.example
  return Problem(
    example.fingerprint(),
    example.question[:120],
    row.benchmark,
    row.out_of_domain,
    example.level,
    example.subject,
    np.array(votes, np.int32),
    events,
    {},
  )


def _credit(row: Generations, votes: list[int], judge: Consistency) -> float:
  """Ties are split evenly."""
  found = judge.analyse_responses(row.example.question, row.responses)
  right = {x.kind for x, vote in zip(found.readings, votes, strict=True) if vote == RIGHT}
  return len(right.intersection(found.leaders)) / max(1, len(found.leaders))
