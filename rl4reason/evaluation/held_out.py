"""Greedy accuracy on held-out examples."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from rl4reason.data.example import Example
from rl4reason.models.model import Model
from rl4reason.rewards.scoring import Reward, score
from rl4reason.sampling.prompts import Prompter
from rl4reason.sampling.rollouts import Group
from rl4reason.sampling.sampler import SamplingConfig, sample

_SAMPLES_KEPT = 3


def evaluate(
  model: Model,
  examples: Sequence[Example],
  prompter: Prompter,
  reward: Reward,
  sampling: SamplingConfig,
) -> dict[str, Any]:
  """The `accuracy`, mean `reward` and `truncated` share, and the first few `samples`, as JSON."""
  starts = [Group.start(prompter.encode(example.question), [()]) for example in examples]
  greedy = dataclasses.replace(sampling, temperature=0.0)
  groups = sample(model, starts, greedy, jax.random.key(0)).groups
  rows: list[dict[str, Any]] = []
  for example, group in zip(examples, groups, strict=True):
    response = prompter.response(group.rollouts[0])
    scores = score(reward, example, [response])
    rows.append(
      {
        "question": example.question,
        "answer": example.answer,
        "response": response.text,
        "finish": response.finish,
        "reward": float(scores.total[0]),
        "right": bool(scores.right[0]),
      }
    )
  return {
    "accuracy": sum(row["right"] for row in rows) / len(rows),
    "reward": sum(row["reward"] for row in rows) / len(rows),
    "truncated": sum(row["finish"] == "length" for row in rows) / len(rows),
    "samples": rows[:_SAMPLES_KEPT],
  }
