"""GRESO's filter (arXiv:2506.02177), with a fixed rate of exploration in place of its tuning."""

from typing import Any

import numpy as np

import rl4reason


def greso_step(run: rl4reason.StepContext, state: rl4reason.TrainState) -> Any:
  # A question is skipped with probability 1 - 0.5 ** z, after z groups in a row of equal rewards.
  streaks, rng = run.memory, np.random.default_rng([run.config.seed, run.step])

  def keep(example: rl4reason.Example) -> bool:
    return rng.random() < max(0.05, 0.5 ** streaks.get(example.question, 0))

  scored = run.collect(state, keep=keep)
  for x in scored:
    question = x.proposal.example.question
    streaks[question] = 0 if np.ptp(x.rewards) else streaks.get(question, 0) + 1
  return run.update(state, run.learner.make_batch(scored))


def get_config() -> rl4reason.Config:
  config = rl4reason.load_config("grpo_tiny")
  config.method = greso_step
  return config
