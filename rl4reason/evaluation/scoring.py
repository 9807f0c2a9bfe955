"""Scores responses as they are sampled, for a reward that could not grade their stored text."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rl4reason.evaluation.stored import Generations
from rl4reason.rewards.answers import CorrectAnswer
from rl4reason.rewards.failures import RecentFailures
from rl4reason.rewards.protocol import AnyReward, hooks_of
from rl4reason.rewards.scoring import Scores, start_scoring
from rl4reason.rollouts.responses import Response
from rl4reason.runtime.threads import MAX_CONCURRENT


def with_responses(
  problems: Sequence[Generations], sampled: Iterable[list[Response]], reward: AnyReward
) -> Iterator[Generations]:
  """Yields each problem with its responses and, unless `reward` is the verifier, their scores.

  Such a reward may read the row's other fields, the turns or the environment, none of which is
  stored. With several hosts, all make the same call.

  Rows with a failed grade are held back until a later one has none. So if failures become common
  and stop the evaluation, those of the outage are not stored, and are graded when it resumes.
  """
  failures, held = RecentFailures(), []
  for row in _scored(problems, sampled, reward):
    errors = (row.scores or {}).get("error", 0)
    failures.check_grader(errors, len(row.responses))
    held.append(row)
    if not errors:
      yield from held
      held.clear()
  yield from held


def _scored(
  problems: Sequence[Generations], sampled: Iterable[list[Response]], reward: AnyReward
) -> Iterator[Generations]:
  hooks, pending = hooks_of(reward), collections.deque[Callable[[], Generations]]()

  def begin(row: Generations) -> Callable[[], Generations]:
    if isinstance(reward, CorrectAnswer):
      return lambda: row
    if not row.responses or (hooks.can_grade and not hooks.can_grade(row.example)):
      return lambda: dataclasses.replace(row, scores={})
    wait = start_scoring(reward, [(row.example, row.responses)])
    return lambda: dataclasses.replace(row, scores=scores_as_json(wait()[0]))

  for problem, responses in zip(problems, sampled, strict=True):
    pending.append(begin(dataclasses.replace(problem, responses=responses)))
    # An asynchronous reward works on later problems while it is waited for.
    while len(pending) > (MAX_CONCURRENT // max(1, len(responses)) if hooks.waits else 0):
      yield pending.popleft()()
  yield from (wait() for wait in pending)


def scores_as_json(scores: Scores) -> dict[str, Any]:
  """Returns a problem's scores in the form of `Generations.scores`."""
  return {
    "rewards": scores.total.tolist(),
    "correct": scores.right.tolist() if scores.has_verdicts else None,
    "terms": {name: values.tolist() for name, values in scores.named().items()},
    "timeout": scores.timeouts,
    "error": scores.errors,
  } | ({} if scores.has_failed is None else {"failed": scores.has_failed.tolist()})
