"""Has a reward prove itself on a sample of the user's own rows, before anything is trained.

A right answer must earn it, and an empty response or another row's answer must not. That needs no
knowledge of a file's layout, so it also finds the misreadings that nobody has thought of.
"""

import dataclasses
import functools
import heapq
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from rl4reason.data.example import Example
from rl4reason.rewards import answers
from rl4reason.rewards.answers import answer_key, compare
from rl4reason.rewards.extraction import written_as
from rl4reason.rewards.numbers import as_number
from rl4reason.rewards.pool import WORKERS
from rl4reason.rewards.protocol import NO_TESTS, AnyReward, hooks_of, parts_of
from rl4reason.rewards.scoring import score_group
from rl4reason.rollouts.responses import Response
from rl4reason.runtime.settings import is_ours
from rl4reason.runtime.threads import in_parallel

# "built_in" leaves out a judge, which costs money, and the user's own code.
Checked = Literal["built_in", "all", "none"]

SAMPLE_ROWS = 64
_MANY, _FEWEST_OF_MANY = 1 / 3, 3
_RIVALS = 3  # A row fails only if it takes this many other rows' answers, or all that there are.
_VARIED = 8  # Among so many different answers, few are the same thing in other words.


@dataclasses.dataclass(frozen=True)
class Failure:
  """A row on which a reward did not prove itself."""

  example: Example
  cause: str
  is_ungradable: bool  # Whether no response to it can be graded.


@dataclasses.dataclass(frozen=True)
class Findings:
  """The result of the check."""

  rows: int  # How many were tried.
  failures: list[Failure]

  @property
  def are_many(self) -> bool:
    """Whether so many rows fail that the fault must lie with the file's reading or the reward."""
    count = len(self.failures)
    return count > _MANY * self.rows and count >= min(_FEWEST_OF_MANY, self.rows)

  def __str__(self) -> str:
    if not self.failures:
      return f"The reward passes its self-check on {self.rows} sampled rows."
    first = self.failures[0]
    return (
      f"The reward fails its self-check on {len(self.failures)} of {self.rows} sampled rows, such "
      f"as {first.example}: {first.cause}."
    )


def sample_of(examples: Iterable[Example]) -> list[Example]:
  """Returns the rows to check. They depend on the questions, and not on their order."""
  return heapq.nsmallest(
    SAMPLE_ROWS, examples, key=lambda x: zlib.crc32(x.question.encode(errors="replace"))
  )


def check_reward(
  reward: AnyReward, examples: Iterable[Example], which: Checked = "built_in"
) -> Findings:
  """Tries each chosen part of `reward` on a sample of `examples`.

  A row that lacks what a grader needs, such as an answer or any tests, is not tried. Training
  counts those rows and leaves them out.
  """
  sample, tried, failures = sample_of(examples), set[int](), dict[int, Failure]()
  for part in parts_of(reward):
    hooks = hooks_of(part)
    is_built_in = is_ours(part) and bool(hooks.gold_response or hooks.reference_response)
    if which == "none" or hooks.compares_responses or not (is_built_in or which == "all"):
      continue
    rows = [x for x in sample if _has_a_key(part, x)]
    trial = functools.partial(_try_built_in if is_built_in else _try_any, part, rows)
    found = in_parallel(trial, range(len(rows)), WORKERS if hooks.concurrent else 1)
    tried.update(map(id, rows))
    failures = {id(x.example): x for x in found if x} | failures
  return Findings(len(tried), list(failures.values()))


def _has_a_key(reward: Any, example: Example) -> bool:
  hooks = hooks_of(reward)
  if hooks.why_ungradable:  # Its key is a row's tests, be they broken.
    return hooks.why_ungradable(example) != NO_TESTS
  return not answers.is_missing(example.answer) or not (hooks.gold_response or hooks.needs_answer)


def _try_built_in(reward: Any, rows: Sequence[Example], index: int) -> Failure | None:
  hooks, example = hooks_of(reward), rows[index]

  def earns(text: str) -> bool:
    return bool(score_group(reward, example, [Response(text, finish="stop_token")]).right[0])

  if hooks.can_grade and not hooks.can_grade(example):
    cause = hooks.why_ungradable and hooks.why_ungradable(example)
    return Failure(example, cause or f"its answer {example.answer!r:.80} cannot be graded", True)
  if earns(""):
    return Failure(example, "an empty response earns the reward", True)
  if (say := hooks.gold_response) and (gold := say(example)):
    # A marker's line may be unable to hold one way of writing the gold, and yet hold another.
    if not (earns(gold) or hooks.can_grade):
      return Failure(example, f"its own answer {example.answer!r:.80} does not earn it", False)
    rivals = _rivals(reward, rows, index)
    if rivals and all(earns(say(x) or "") for x in rivals) and _differs(rivals[0], example, rows):
      cause = f"another row's answer {rivals[0].answer!r:.80} counts as its {example.answer!r:.80}"
      return Failure(example, cause, False)
  reference = hooks.reference_response and hooks.reference_response(example)
  if reference and not earns(reference):
    cause = f"its own solution, which ends {reference[-80:]!r}, does not earn it"
    cause += f" (the gold is {example.answer!r:.80})" * bool(example.answer)
    return Failure(example, cause, False)
  return None


def _try_any(reward: Any, rows: Sequence[Example], index: int) -> Failure | None:
  """Tries a reward whose format is unknown. Its best right response must beat each wrong one."""
  example, form = rows[index], hooks_of(reward).answer_format

  def best(source: Example) -> float:
    forms = [form] if form else ["last-number", "boxed", "<answer>", "####"]
    texts = [written_as(source.answer, x) for x in forms if source.answer]
    return value([*texts, *filter(None, [source.solution])] or [""])

  def value(texts: Sequence[str]) -> float:
    responses = [Response(text, finish="stop_token") for text in texts]
    return float(score_group(reward, example, responses).correctness.max())

  if not (example.answer or example.solution):
    return None
  if (right := best(example)) <= value([""]):
    return Failure(example, "its own answer earns no more than an empty response", False)
  rivals = _rivals(reward, rows, index)
  if rivals and all(best(x) >= right for x in rivals) and _differs(rivals[0], example, rows):
    return Failure(example, f"another row's answer {rivals[0].answer!r:.80} earns as much", False)
  return None


def _rivals(reward: Any, rows: Sequence[Example], index: int) -> list[Example]:
  """Returns the next few rows whose answers are not this row's, nor near enough to be meant."""
  example, rivals = rows[index], []
  seen = {answer_key(x) for x in (example.answer, *example.alternatives, "")}
  tolerance, gold = getattr(reward, "tolerance", 0), as_number(example.answer)
  for other in (*rows[index + 1 :], *rows[:index]):
    value = as_number(other.answer)
    is_near = gold is not None and value is not None and abs(value - gold) <= tolerance * abs(gold)
    if not is_near and (key := answer_key(other.answer)) not in seen:
      seen.add(key)
      rivals.append(other)
    if len(rivals) == _RIVALS:
      break
  return rivals


def _differs(rival: Example, example: Example, rows: Sequence[Example]) -> bool:
  """Returns whether an accepted answer is surely another. A few may all be one, as 1/2 and 50%."""
  is_varied = len({answer_key(x.answer) for x in rows}) >= _VARIED
  return is_varied or not compare(rival.answer, example.answer)
