"""Stores what each step was trained on: its groups, and its attempts at each problem."""

import gzip
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rl4reason.collecting.guide import Outcome, Proposal
from rl4reason.collecting.step_metrics import Attempt, StepSamples
from rl4reason.data.example import Turn
from rl4reason.evaluation.stored_rollouts import problem_id
from rl4reason.learner.batch import TrainSequence
from rl4reason.runtime.files import make_folder, remove, size_of, write_bytes
from rl4reason.training.config import LoggingConfig
from rl4reason.workdirs.jsonl import Log, read_rows
from rl4reason.workdirs.kinds import TrainWorkdir, files_by_step


class RolloutLog:
  """Writes a workdir's rollouts/ and attempts.jsonl, from the step after `step` on.

  What a killed run wrote after `step` is dropped, since the resumed run writes it again.
  """

  def __init__(self, workdir: TrainWorkdir, config: LoggingConfig, step: int) -> None:
    self._workdir, self._config = workdir, config
    self._attempts = Log(workdir.attempts, step)
    self._known = {problem for row in read_rows(workdir.attempts) for problem in row["questions"]}
    self._sizes: dict[int, int] = {}  # The bytes of each stored step.
    for stored, path in files_by_step(workdir.rollouts).items():
      if stored > step:
        remove(path)
      else:
        self._sizes[stored] = size_of(path)

  def step(self, step: int, stage: str, samples: StepSamples) -> None:
    """Counts a step's attempts, and stores its groups if `logging.rollouts_every` chooses it."""
    if not samples.attempts:
      return
    proposals = {x.proposal for x in samples.attempts} | {x.proposal for x in samples.stored}
    ids = {proposal: problem_id(proposal.example) for proposal in proposals}
    self._count(step, samples.attempts, ids)
    every = self._config.rollouts_every
    if not every or step % every:
      return
    place = {"step": step, **({"stage": stage} if stage else {})}
    groups = [
      place | {"group": number} | _describe_group(x, ids[x.proposal], samples.trained.get(x))
      for number, x in enumerate(samples.stored)
    ]
    lines = "".join(json.dumps(group) + "\n" for group in groups)
    content = gzip.compress(lines.encode(), compresslevel=3, mtime=0)
    make_folder(self._workdir.rollouts)
    write_bytes(self._workdir.rollouts_at(step), content)
    self._sizes[step] = len(content)
    for dropped in steps_to_drop(self._sizes, every, self._config.rollouts_megabytes * 1e6):
      remove(self._workdir.rollouts_at(dropped))
      del self._sizes[dropped]

  def close(self) -> None:
    self._attempts.close()

  def _count(self, step: int, attempts: Sequence[Attempt], ids: Mapping[Proposal, str]) -> None:
    by_problem: dict[str, list[Attempt]] = {}
    for attempt in attempts:
      by_problem.setdefault(ids[attempt.proposal], []).append(attempt)
    problems, questions = {}, {}
    for problem, own in by_problem.items():
      unaided = [attempt for attempt in own if attempt.is_unaided]
      problems[problem] = [len(own), _solved(own), len(unaided), _solved(unaided)]
      if problem not in self._known:
        questions[problem] = own[0].proposal.example.question
    self._attempts.write({"step": step, "problems": problems, "questions": questions})
    self._known.update(questions)


def steps_to_drop(sizes: Mapping[int, int], every: int, budget: float) -> list[int]:
  """Returns the stored steps to delete so that the rest take at most `budget` bytes.

  Odd multiples of `every` go first, then odd multiples of twice that, and so on. The steps that
  remain are thus spread over the whole run. The newest always stays.
  """
  excess, dropped = sum(sizes.values()) - budget, []
  if excess <= 0:
    return []
  for step in sorted(sorted(sizes)[:-1], key=lambda step: (step // every) & -(step // every)):
    dropped.append(step)
    if (excess := excess - sizes[step]) <= 0:
      break
  return dropped


def _solved(attempts: Sequence[Attempt]) -> int | None:
  verdicts = [attempt.is_right for attempt in attempts]
  return None if None in verdicts else verdicts.count(True)


def _describe_group(
  outcome: Outcome, problem: str, sequences: Sequence[TrainSequence | None] | None
) -> dict[str, Any]:
  """Returns a group as JSON data. `sequences` is None if it took no part in the update."""
  proposal, example = outcome.proposal, outcome.proposal.example
  rollouts = [
    _describe_rollout(outcome, index, sequences[index] if sequences else None)
    for index in range(len(outcome.group.rollouts))
  ]
  return {
    "problem_id": problem,
    "question": example.question,
    "answer": example.answer,
    **({"history": [x.as_json() for x in example.history]} if example.history else {}),
    **({"asked": proposal.question} if proposal.question != example.question else {}),
    "trained": sequences is not None,
    "rollouts": rollouts,
  }


def _describe_rollout(
  outcome: Outcome, index: int, sequence: TrainSequence | None
) -> dict[str, Any]:
  group, scores, prefix = outcome.group, outcome.scores, outcome.proposal.prefixes[index]
  response = group.responses[index]
  row: dict[str, Any] = {
    "response": response.text,
    "reward": _finite(scores.total[index]) if scores.counts[index] else None,
    "terms": {name: _finite(values[index]) for name, values in scores.terms.items()},
    "right": bool(scores.right[index]) if scores.has_verdicts and scores.counts[index] else None,
    "advantage": None if sequence is None else _mean_advantage(sequence),
    "finish": response.finish,
    "tokens": int(group.rollouts[index].sampled.sum()),
    "revealed": outcome.proposal.quoted + len(prefix),
  }
  if scores.measures:
    row["measures"] = {name: _finite(values[index]) for name, values in scores.measures.items()}
  if len(prefix) and group.tokenizer:
    row["prefix"] = group.tokenizer.decode(prefix)
  if len(response.turns) > 1:
    row["turns"] = [{"text": turn.text, "reply": _reply_text(turn)} for turn in response.turns]
  return row


def _mean_advantage(sequence: TrainSequence) -> float | None:
  """Returns the mean over the tokens that have a policy loss, or 0 if none has."""
  advantages = sequence.advantages[~sequence.is_supervised]
  if not len(advantages):
    return 0.0
  return _finite(advantages.mean() if np.ptp(advantages) else advantages[0])


def _reply_text(turn: Turn) -> str:
  return "\n".join(part if isinstance(part, str) else "[image]" for part in turn.reply)


def _finite(value: Any) -> float | None:
  return float(value) if math.isfinite(value) else None
