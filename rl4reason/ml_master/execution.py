"""Runs a proposed script in the sandbox on each of a task's folds, and scores it."""

import dataclasses
import functools
import json
import statistics
from collections.abc import Iterator, Sequence

import numpy as np

from rl4reason.ml_master.coder import OUTPUT, Proposal, clipped
from rl4reason.ml_master.folds import Fold, ScoredSubmission
from rl4reason.ml_master.tables import InvalidTable
from rl4reason.ml_master.task import Task
from rl4reason.ml_master.tree import Result
from rl4reason.sandbox.scripts import Ran, ScriptLimits

SUBMISSION = "submission/submission.csv"

_ON_EVERY_FOLD = """\
import json, os, pathlib

home, written = pathlib.Path.cwd(), []
for fold in range({folds}):
    (folder := home / f"working/{{fold}}").joinpath("submission").mkdir(parents=True)
    (folder / "input").symlink_to(home / f"input/{{fold}}")
    os.chdir(folder)
    exec(compile({code!r}, "solution.py", "exec"), {{"__name__": "__main__"}})
    written.append((folder / {submission!r}).read_text("utf-8"))
(home / {submission!r}).write_text(json.dumps(written))
"""


def execute(
  task: Task, limits: ScriptLimits, proposal: Proposal, seconds: float, *, is_ours: bool = False
) -> tuple[Result, ScoredSubmission | None]:
  """Returns a script's result, and what it wrote if it worked.

  Args:
    task: gives the folds.
    limits: those of one run of the script.
    proposal: the script.
    seconds: what is left of the search's time.
    is_ours: whether the script is from our grammar. Then one process runs all the folds, which
      saves importing scikit-learn for each. A model's script could read its labels in another fold.
  """
  run = _run_together if is_ours and len(task.folds) > 1 else _run_apart
  judged = []
  for fold, ran in zip(task.folds, run(proposal.code, task.folds, limits, seconds), strict=True):
    result = functools.partial(Result, proposal.plan, proposal.code, clipped(ran.output, OUTPUT))
    if ran.fault or ran.product is None:
      return result(fault=ran.fault or f"it wrote no {SUBMISSION}"), None
    try:
      judged.append(fold.judge(ran.product, ran.output))
    except InvalidTable as error:
      return result(fault=f"its submission {error}"), None
  score = statistics.fmean(x.score for x in judged)
  found = [x.predictions for x in judged if x.predictions is not None]
  predictions = np.concatenate(found) if found else None
  return result(metric=score), ScoredSubmission(score, judged[0].submission, predictions)


def _run_apart(
  code: str, folds: Sequence[Fold], limits: ScriptLimits, seconds: float
) -> Iterator[Ran]:
  for fold in folds:
    yield (ran := _within(limits, limits.seconds, seconds).run(code, fold.inputs, SUBMISSION))
    seconds -= ran.seconds


def _run_together(
  code: str, folds: Sequence[Fold], limits: ScriptLimits, seconds: float
) -> Iterator[Ran]:
  inputs = {f"{n}/{name}": x for n, fold in enumerate(folds) for name, x in fold.inputs.items()}
  source = _ON_EVERY_FOLD.format(folds=len(folds), code=code, submission=SUBMISSION)
  ran = _within(limits, len(folds) * limits.seconds, seconds).run(source, inputs, SUBMISSION)
  if ran.fault or ran.product is None:
    yield ran
    return
  for text in json.loads(ran.product):
    yield dataclasses.replace(ran, product=text.encode())


def _within(limits: ScriptLimits, seconds: float, seconds_left: float) -> ScriptLimits:
  return dataclasses.replace(limits, seconds=min(seconds, max(1, round(seconds_left))))
