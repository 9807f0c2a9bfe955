"""Greedy accuracy and pass@k on a run's held-out examples."""

import collections
import dataclasses
import logging
import random
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from rl4reason.data.example import Example, label_key
from rl4reason.evaluation.regrade import evaluate_stored
from rl4reason.evaluation.resume import store_rows
from rl4reason.evaluation.scoring import with_responses
from rl4reason.evaluation.stored import Generations
from rl4reason.models.model import Model
from rl4reason.rewards.answers import CorrectAnswer
from rl4reason.rewards.failures import RecentFailures
from rl4reason.rewards.protocol import AnyReward
from rl4reason.rewards.scoring import Scores, script_of, start_scoring
from rl4reason.rollouts.config import SamplingConfig
from rl4reason.rollouts.groups import Rollout, Tokens
from rl4reason.rollouts.responses import Response
from rl4reason.runtime import hosts
from rl4reason.sampling.generator import Generator
from rl4reason.sampling.prompts import Prompter
from rl4reason.sampling.sampler import sample
from rl4reason.workdirs.workdir import Workdir

_SAMPLES_KEPT = 3

_log = logging.getLogger(__name__)


def decode_greedily(
  model: Model,
  examples: Sequence[Example],
  prompter: Prompter,
  sampling: SamplingConfig,
  scripts: Sequence[Tokens] | None = None,
) -> list[Rollout]:
  """Returns one rollout at temperature 0 for each example, forcing any tokens in `scripts`."""
  starts = [
    prompter.start(example, script=script)
    for example, script in zip(examples, scripts or [()] * len(examples), strict=True)
  ]
  greedy = dataclasses.replace(sampling, temperature=0.0)
  return [group.rollouts[0] for group in sample(model, starts, greedy, jax.random.key(0)).groups]


def forced_metrics(
  model: Model,
  examples: Sequence[Example],
  prompter: Prompter,
  sampling: SamplingConfig,
  reward: AnyReward,
) -> dict[str, float]:
  """Returns the accuracy when the task forces every token it can, or {} if it forces none."""
  rng = random.Random(0)
  scripts = [script_of(reward, example, model.tokenizer, rng, every=True) for example in examples]
  if not any(map(len, scripts)):
    return {}
  rows = decode_greedily(model, examples, prompter, sampling, scripts)
  return {"forced_accuracy": accuracy_of(examples, list(map(prompter.response, rows)), reward)}


def score_each(
  examples: Sequence[Example], responses: Sequence[Response], reward: AnyReward
) -> list[Scores]:
  """Scores the one response to each example, or raises if the grader fails on many."""
  scored = start_scoring(reward, [(x, [y]) for x, y in zip(examples, responses, strict=True)])()
  errors = sum(scores.errors for scores in scored)
  RecentFailures().check_grader(errors, len(scored), is_all=True)
  return scored


def accuracy_of(
  examples: Sequence[Example], responses: Sequence[Response], reward: AnyReward
) -> Any:
  """Returns the share of right responses, or None if the reward does not tell right from wrong."""
  return held_out_metrics(examples, responses, score_each(examples, responses, reward))["accuracy"]


def held_out_metrics(
  examples: Sequence[Example], responses: Sequence[Response], scored: Sequence[Scores]
) -> dict[str, Any]:
  """Returns the mean scores, those of `correct` by subject, and the first few `samples`.

  The accuracy is None if the reward does not tell right from wrong. A response on which the
  grader failed is left out, and counted.
  """
  rows: list[dict[str, Any]] = []
  errors = sum(scores.errors for scores in scored)
  sums, by_subject = collections.defaultdict[str, float](float), collections.defaultdict(list)
  spellings: dict[str, str] = {}
  has_verdicts = all(scores.has_verdicts for scores in scored)
  for example, response, scores in zip(examples, responses, scored, strict=True):
    if scores.errors:
      continue
    for name, values in scores.named().items():
      sums[name] += float(values[0])
    if example.subject:
      subject = spellings.setdefault(label_key(example.subject), example.subject)
      by_subject[subject].append(float(scores.correctness[0]))
    rows.append(
      {
        "question": example.question,
        "answer": example.answer,
        "response": response.text,
        "finish": response.finish,
        "reward": float(scores.total[0]),
        "right": bool(scores.right[0]) if has_verdicts else None,
      }
    )
  means = {subject: statistics.fmean(x) for subject, x in sorted(by_subject.items())}
  return {
    "accuracy": sum(row["right"] for row in rows) / len(rows) if has_verdicts else None,
    "reward": sum(row["reward"] for row in rows) / len(rows),
    "truncated": sum(row["finish"] == "length" for row in rows) / len(rows),
    **({"grader_errors": errors} if errors else {}),
    **(
      {"agent_errors": raised} if (raised := sum(bool(x.ending.error) for x in responses)) else {}
    ),
    **{name: total / len(rows) for name, total in sums.items()},
    **(
      {"by_subject": means, "mean_of_subjects": statistics.fmean(means.values())} if means else {}
    ),
    "samples": rows[:_SAMPLES_KEPT],
  }


def final_pass_at_k(
  generator: Generator,
  problems: Sequence[Generations],
  reward: AnyReward,
  k: int,
  path: Path,
  workdir: Workdir,
) -> dict[str, Any]:
  """Samples k responses to each problem, and returns the metrics that `eval` reports.

  Responses are appended to `path` as they finish, and a second call resumes from there.
  """
  examples = [problem.example for problem in problems]

  def rows_from(start: int) -> Iterator[dict[str, Any]]:
    stream = generator.generate(examples, k, 0, start)
    return (x.as_row() for x in with_responses(problems[start:], stream, reward))

  store_rows(path, len(problems), rows_from, workdir)
  verifier = reward if isinstance(reward, CorrectAnswer) else None
  return hosts.on_primary(lambda: evaluate_stored(path, verifier))
