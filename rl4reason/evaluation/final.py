"""pass@k of a run's last weights on its held-out examples. Every host takes part."""

import functools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rl4reason.evaluation.regrade import evaluate_stored
from rl4reason.evaluation.scoring import with_responses
from rl4reason.evaluation.stored import Generations
from rl4reason.rewards.answers import CorrectAnswer
from rl4reason.rewards.protocol import AnyReward
from rl4reason.runtime import hosts
from rl4reason.runtime.files import make_folder
from rl4reason.runtime.progress import progress_bar
from rl4reason.sampling.generator import Generator
from rl4reason.workdirs.jsonl import Log

_log = logging.getLogger(__name__)


def final_pass_at_k(
  generator: Generator,
  problems: Sequence[Generations],
  reward: AnyReward,
  k: int,
  path: Path,
  check_held: Callable[[], None],
) -> dict[str, Any]:
  """Samples k responses to each problem, and returns the metrics that `eval` reports.

  Responses are appended to `path` as they finish, and a second call resumes from there.
  """
  log: Any = None
  examples = [problem.example for problem in problems]

  def begin() -> int:
    nonlocal log
    make_folder(path.parent)
    log = Log(path)
    return log.count

  def store(row: Generations) -> None:
    check_held()
    log.write(row.as_row())

  def grade() -> dict[str, Any]:
    log.close()
    return evaluate_stored(path, reward if isinstance(reward, CorrectAnswer) else None)

  done = hosts.on_primary(begin)
  _log.info("Storing %d responses to each held-out problem in %s.", k, path)
  stream = generator.generate(examples, k, 0, done)
  with progress_bar(done, len(examples), "problem") as advance:
    for row in with_responses(problems[done:], stream, reward):
      hosts.on_primary(functools.partial(store, row))
      advance({})
  return hosts.on_primary(grade)
