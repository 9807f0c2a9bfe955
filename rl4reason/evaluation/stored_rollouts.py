"""Reads what a run was trained on: its stored groups, and its attempts at each problem."""

import collections
import gzip
import itertools
import json
import operator
import zlib
from collections.abc import Iterator
from typing import Any

from rl4reason.data.example import Example
from rl4reason.runtime.errors import UserError, abridge
from rl4reason.runtime.files import PathLike
from rl4reason.workdirs.identity import data_digest
from rl4reason.workdirs.jsonl import read_lines, read_rows
from rl4reason.workdirs.kinds import TrainWorkdir, files_by_step

Row = dict[str, Any]

# The numbers that attempts.jsonl lists for each problem of a step, in this order.
COUNTS = ("attempts", "solved", "unaided_attempts", "unaided_solved")


def problem_id(example: Example) -> str:
  """Returns a short name for a problem, which is the same in every run that has it."""
  return data_digest([example.fingerprint(), example.answer, example.extra])[:12]


class StoredGroups:
  """The groups that a training workdir has stored. Each is a dict with a list of `rollouts`.

  Attributes:
    steps: the steps that have any, in order.
  """

  def __init__(self, workdir: TrainWorkdir) -> None:
    self._files, self._samples = files_by_step(workdir.rollouts), _logged_samples(workdir)
    self.steps = sorted(self._files.keys() | self._samples.keys())

  def at(self, step: int) -> list[Row]:
    """Returns the groups of one of the `steps`."""
    if step not in self._files:
      return [self._samples[step]]
    try:
      lines = gzip.decompress(self._files[step].read_bytes()).splitlines()
      return list(map(json.loads, lines))
    except FileNotFoundError:  # The run is live, and has just thinned its steps.
      return []
    except (gzip.BadGzipFile, EOFError, zlib.error, ValueError) as error:
      raise UserError(f"{self._files[step]} is damaged ({error}). Delete it.") from None


def read_rollouts(
  workdir: PathLike, *, step: int | None = None, problem: str | None = None
) -> Iterator[Row]:
  """Yields each rollout that a training run has stored, in the order of its steps.

  Args:
    workdir: the run's folder.
    step: yields only the rollouts of this step, counted from 1.
    problem: yields only those of the problem with this id.

  Yields:
    Dicts with the `step`, `question`, `response`, `reward`, `terms`, `advantage` and more.
  """
  (folder := TrainWorkdir(workdir)).read_config("train")
  stored = StoredGroups(folder)
  if not stored.steps:
    raise UserError(
      f"{folder.path} has no stored rollouts. SFT samples none, and logging.rollouts_every=0 "
      "stores none."
    )
  if step is not None and step not in stored.steps:
    nearest = sorted(sorted(stored.steps, key=lambda other: abs(other - step))[:3])
    raise UserError(
      f"{folder.path} has no rollouts of step {step}. The nearest stored steps are "
      f"{abridge(list(map(str, nearest)))}."
    )
  for chosen in stored.steps if step is None else [step]:
    for group in stored.at(chosen):
      if problem in (None, group["problem_id"]):
        shared = {name: value for name, value in group.items() if name != "rollouts"}
        yield from (shared | rollout for rollout in group["rollouts"])


def read_attempts(workdir: PathLike, *, step: int | None = None) -> list[Row]:
  """Returns how often a training run has attempted and solved each problem that it has drawn.

  Every step counts, whether or not its rollouts are stored. An attempt is one sampled response.

  Args:
    workdir: the run's folder.
    step: counts only this step.

  Returns:
    A dict for each problem, with its `problem_id`, `question`, `attempts` and `solved`, the same
    two counts for the `unaided_` responses, which saw no part of a trace, and the `first_solved`
    step. The counts of successes are None if the reward does not tell right from wrong.
  """
  (folder := TrainWorkdir(workdir)).read_config("train")
  questions: dict[str, str] = {}
  totals: dict[str, Row] = {}
  for row in itertools.chain(map(_counted, _logged_samples(folder).values()), _attempts(folder)):
    questions |= row["questions"]
    for problem, counts in row["problems"].items() if step in (None, row["step"]) else ():
      named = {"problem_id": problem, "question": questions.get(problem)}
      total = totals.setdefault(problem, named | dict.fromkeys([*COUNTS, "first_solved"]))
      for name, count in zip(COUNTS, counts, strict=True):
        if count is not None:
          total[name] = (total[name] or 0) + count
      if total["solved"] and total["first_solved"] is None:
        total["first_solved"] = row["step"]
  return list(totals.values())


def _attempts(workdir: TrainWorkdir) -> Iterator[Row]:
  for number, line in enumerate(read_lines(workdir.attempts), 1):
    try:
      yield json.loads(line)
    except ValueError:
      raise UserError(f"{workdir.attempts} is damaged: line {number} is not JSON.") from None


def _logged_samples(workdir: TrainWorkdir) -> dict[int, Row]:
  """Returns the groups of samples.jsonl, for the steps before the run began to count attempts.

  They are all that a workdir without attempts.jsonl has. They have no terms and no advantages.
  """
  first = next(_attempts(workdir), None)
  rows = [x for x in read_rows(workdir.samples) if first is None or x["step"] < first["step"]]
  groups = {}
  for step, samples in itertools.groupby(rows, operator.itemgetter("step")):
    own = list(samples)
    question, answer = own[0]["question"], own[0]["answer"]
    rollouts = [
      {"response": x["response"], "reward": x["reward"], "terms": {}, "right": None}
      | {"advantage": None, "finish": x.get("finish"), "tokens": x.get("sampled")}
      | {"revealed": x.get("revealed", 0)}
      for x in own
    ]
    problem = problem_id(Example(question, answer))
    named = {"problem_id": problem, "question": question, "answer": answer}
    groups[step] = {"step": step, "group": 0, **named, "trained": None, "rollouts": rollouts}
  return groups


def _counted(group: Row) -> Row:
  """Returns a group of samples.jsonl as a line of attempts.jsonl. Its verdicts are unknown."""
  hinted = collections.Counter(bool(x["revealed"]) for x in group["rollouts"] if x["tokens"] != 0)
  return {
    "step": group["step"],
    "questions": {group["problem_id"]: group["question"]},
    "problems": {group["problem_id"]: [hinted.total(), None, hinted[False], None]},
  }
