"""Adds responses to an evaluation's stored problems, when it is run again with a larger k."""

import itertools
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rl4reason.evaluation.resume import store_rows
from rl4reason.evaluation.scoring import with_responses
from rl4reason.evaluation.stored import Generations, have_failed
from rl4reason.rewards.protocol import AnyReward
from rl4reason.rollouts.responses import Response
from rl4reason.runtime.files import remove, replacing
from rl4reason.workdirs.jsonl import Log, read_lines
from rl4reason.workdirs.kinds import EvalWorkdir

Row = dict[str, Any]

_log = logging.getLogger(__name__)


def extend_responses(
  folder: EvalWorkdir,
  problems: Sequence[Generations],
  k: int,
  reward: AnyReward,
  sampled: Callable[[int, int, int], Iterator[list[Response]]],
) -> None:
  """Brings each stored problem up to `k` responses. It may be killed and called again.

  The longer rows go to a second file as they come, and replace the stored ones at the end.

  Args:
    folder: a held workdir, with a row for each of the `problems`.
    problems: the evaluation's problems.
    k: the number of responses wanted.
    reward: scores the new responses, unless it is the verifier.
    sampled: given `start`, `end` and `skip`, yields the responses to the problems in that range
      without the first `skip` of each.
  """
  _adopt_extended(folder)
  # A problem without responses was too long or refused, and would be so again.
  counts = [min(k, len(row["responses"])) or k for row in _rows(folder)]
  if not (missing := sum(k - count for count in counts)):
    return
  _log.info("Sampling %d more responses, for %d to each problem.", missing, k)

  def rows_from(start: int) -> Iterator[Row]:
    stored = itertools.islice(_rows(folder), start, None)
    for count, run in itertools.groupby(counts[start:]):
      end = start + len(list(run))
      own: Iterable[Generations] = problems[start:end]  # These have no responses to add.
      if count < k:
        own = with_responses(problems[start:end], sampled(start, end, count), reward)
      yield from (_joined(old, new.as_row()) for new, old in zip(own, stored, strict=False))
      start = end

  store_rows(folder.extended_responses, len(counts), rows_from, folder)
  _adopt_extended(folder)


def _rows(folder: EvalWorkdir) -> Iterator[Row]:
  return map(json.loads, read_lines(folder.responses))


def _adopt_extended(folder: EvalWorkdir) -> None:
  """Replaces the first stored rows with their longer versions, as far as there are any."""
  log = Log(folder.extended_responses)
  log.close()
  if log.count:
    rest = itertools.islice(read_lines(folder.responses), log.count, None)
    with replacing(folder.responses) as scratch, scratch.open("wb") as file:
      file.writelines(itertools.chain(read_lines(folder.extended_responses), rest))
      file.flush()
      os.fsync(file.fileno())
  remove(folder.extended_responses)


def _joined(old: Row, new: Row) -> Row:
  """Returns a stored row with the responses and scores of `new` after its own."""
  if not new["responses"]:
    return old
  row = old | new | {name: old[name] + new[name] for name in ("responses", "finishes")}
  if (first := old.get("scores")) and (second := new.get("scores")):
    has_verdicts = None not in (first["correct"], second["correct"])
    row["scores"] = {name: first[name] + second[name] for name in ("rewards", "timeout", "error")}
    row["scores"]["correct"] = first["correct"] + second["correct"] if has_verdicts else None
    if any(failed := have_failed(first) + have_failed(second)):
      row["scores"]["failed"] = failed
    row["scores"]["terms"] = {
      name: [x for part in (first, second) for x in _term(part, name)]
      for name in first["terms"] | second["terms"]
    }
  return row


def _term(scores: Row, name: str) -> list[float]:
  return scores["terms"].get(name, [0.0] * len(scores["rewards"]))
