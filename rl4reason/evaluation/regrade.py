"""Metrics from stored generations. Nothing here needs a model."""

import dataclasses
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rl4reason.consistency.analysis import AnswerRule
from rl4reason.data.fields import FieldNames
from rl4reason.data.files import read_rows
from rl4reason.data.reader import Entry, ExampleReader
from rl4reason.data.values import as_text
from rl4reason.evaluation.comparable import PAIR_UNLIKE, Protocol, differences, protocol_at
from rl4reason.evaluation.plots import plot_pass_at_k
from rl4reason.evaluation.stored import (
  Generations,
  as_sample,
  distinct_names,
  read_generations,
  stored_grading,
)
from rl4reason.evaluation.summary import gained_and_lost, summarise
from rl4reason.evaluation.tally import tally
from rl4reason.rewards.answers import CorrectAnswer
from rl4reason.rewards.pool import WORKERS
from rl4reason.rollouts.responses import Response
from rl4reason.runtime import settings
from rl4reason.runtime.defaults import fill_unset, is_auto
from rl4reason.runtime.errors import UserError, abridge
from rl4reason.runtime.files import PathLike, as_path
from rl4reason.runtime.threads import in_parallel
from rl4reason.workdirs.trained_with import REWARD_KEYS

_PICTURES = (".png", ".svg", ".pdf")

_log = logging.getLogger(__name__)


def evaluate_stored(
  responses: PathLike | Sequence[PathLike],
  reward: CorrectAnswer | None = None,
  *,
  k: int | None = None,
  against: Sequence[PathLike] = (),
  plot: PathLike | None = None,
  answer_rule: AnswerRule | None = None,
  pair_unlike: bool = False,
) -> dict[str, Any]:
  """Grades files of generations, or evaluations' workdirs. Each of `against` is another run.

  Unless `reward` chooses an answer format, each workdir is graded in the one that it was made with.
  A run that was prompted, sampled or graded otherwise is refused, unless `pair_unlike`.
  """
  reward = reward or CorrectAnswer()
  sources = [responses] if isinstance(responses, str | os.PathLike) else responses
  check_comparison(reward, against, plot)
  protocol = _graded_protocol(reward, sources[0])
  unlike = [check_alike(protocol, reward, source, pair_unlike) for source in against]
  ours = tally(_rows(sources), own := graded_as_stored(reward, sources[0]), answer_rule)
  summary = summarise(ours.problems, k)
  summary["left_out"] = ours.left_out
  if summary.get("no_answer") == 1 and is_auto(own.answer_format):
    _refuse_if_right_in_another_format(sources)
  if (summary.get("no_answer") or 0) > 0.5:
    _log.warning(
      "%.0f%% of responses hold no answer in the format '%s'. Check the format, that the prompt "
      "asks for it, and the token limit.",
      *(100 * summary["no_answer"], own.answer_format),
    )
  if (most := summary.get("pass@1_at_most")) is not None:
    _log.warning(
      "%.0f%% of responses were cut off at the token limit. With more tokens, pass@1 could be "
      "anywhere from %.3f to %.3f.",
      *(100 * summary["truncated"], summary["pass@1"], most),
    )
  names = distinct_names([sources[0], *against])
  runs = {names[0]: summary}
  for name, source, how in zip(names[1:], against, unlike, strict=True):
    theirs = tally(_rows([source]), graded_as_stored(reward, source)).problems
    summary.setdefault("against", {})[name] = gained_and_lost(ours.problems, theirs)
    summary["against"][name] |= {"protocols_differ": how} if how else {}
    if plot:
      runs[name] = summarise(theirs)
  if plot and "curve" in summary:
    plot_pass_at_k(as_path(plot), runs)
  return summary


def check_comparison(
  reward: CorrectAnswer, against: Sequence[PathLike], plot: PathLike | None
) -> None:
  """Raises `UserError` for bad grading settings, a bad plot name or a missing baseline."""
  settings.check(reward)
  if plot and Path(plot).suffix not in _PICTURES:
    raise UserError(f"The plot's name must end in {', '.join(_PICTURES)}, unlike {plot}.")
  if missing := [source for source in against if not as_path(source).exists()]:
    raise UserError(f"There is no file or workdir {missing[0]} to compare against.")


def check_alike(
  protocol: Protocol, reward: CorrectAnswer, baseline: PathLike, pair_unlike: bool
) -> str | None:
  """Returns how `protocol` differs from a baseline's, which it refuses unless `pair_unlike`."""
  if how := differences(protocol, _graded_protocol(reward, baseline)):
    message = f"This evaluation is not measured as {baseline} was: {how}."
    if not pair_unlike:
      raise UserError(f"{message} Evaluate both alike, or add {PAIR_UNLIKE}.")
    _log.warning("%s", message)
  return how


def _graded_protocol(reward: CorrectAnswer, source: PathLike) -> Protocol:
  """Returns the protocol of stored responses when they are graded again with `reward`."""
  protocol = protocol_at(source)
  if not protocol or (is_auto(reward.answer_format) and protocol["reward"] != "CorrectAnswer"):
    return protocol
  used = settings.flatten({"reward": settings.describe(graded_as_stored(reward, source))})
  kept = {key: x for key, x in protocol.items() if "reward" not in key}
  return kept | {"reward": "CorrectAnswer"} | {key: used[key] for key in REWARD_KEYS}


def _refuse_if_right_in_another_format(sources: Sequence[PathLike]) -> None:
  """Raises `UserError` if a score of 0 comes only from expecting boxed answers."""
  for form in ("####", "<answer>", "last-number"):
    reward = CorrectAnswer(form)
    if any(reward(row.example, x) for row in _rows(sources) for x in row.responses):
      raise UserError(
        f"No response holds a boxed answer, but some are right in the format '{form}'. "
        "Choose one with --answer-format."
      )


def graded_as_stored(reward: CorrectAnswer, source: PathLike) -> CorrectAnswer:
  """Returns a copy of `reward` that takes the settings it did not choose from a workdir's."""
  reward = dataclasses.replace(reward)
  if is_auto(reward.answer_format):
    stored = {key.removeprefix("reward."): x for key, x in stored_grading(source).items()}
    fill_unset(reward, stored, stored)
  return reward


def _rows(sources: Sequence[PathLike]) -> Iterator[Generations]:
  """Yields the rows of all sources, renaming a benchmark that an earlier source also has."""
  owners: dict[str, int] = {}
  for index, source in enumerate(sources):
    for row in read_generations(source):
      taken = owners.setdefault(row.benchmark, index) != index
      yield dataclasses.replace(row, benchmark=f"{row.benchmark} ({source})") if taken else row


def grade_file(path: Path, reward: CorrectAnswer) -> Iterator[dict[str, Any]]:
  """Yields `correct`, its `status` and the `extracted` answer for each {response, answer} row."""
  rows = ((origin, as_sample(row)) for origin, row in read_rows(path))
  reader = ExampleReader(rows, FieldNames(), needs_question=False, needs_answer=True)

  def graded(entry: Entry) -> dict[str, Any]:
    example, row = entry
    text = next(iter(row.get("responses", ())), None)
    if not isinstance(text, str | int | float):
      raise UserError(
        f"{example.origin} has no 'response' text. Its fields are {abridge(row, 12)}."
      )
    finish = row.get("finish") or row.get("finish_reason")
    response = Response(as_text(text), finish=finish)
    grade = reward(example, response)
    return {
      "correct": bool(grade),
      "status": grade.status if grade or reward.can_grade(example) else "ungradable_answer",
      "extracted": reward.extract(response),
    }

  results = in_parallel(graded, reader, WORKERS)
  if (first := next(results, None)) is None:
    raise UserError(f"{path} holds no rows.")
  yield first
  yield from results
