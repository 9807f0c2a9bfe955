"""The 80/20 rule (arXiv:2506.01939): only the batch's 20% highest-entropy tokens have a loss."""

from dataclasses import replace
from typing import Any

import numpy as np

import rl4reason


def high_entropy_step(run: rl4reason.StepContext, state: rl4reason.TrainState) -> Any:
  batch = run.learner.make_batch(run.collect(state))
  entropies = np.concatenate([x.rollout.entropy[x.rollout.sampled] for x in batch.sequences])
  least = np.quantile(entropies, 0.8)
  share = np.mean(entropies >= least)  # The paper divides by the number of tokens that it keeps.
  masked = [
    replace(x, advantages=x.advantages * (x.rollout.entropy[x.token_index] >= least) / share)
    for x in batch.sequences
  ]
  return run.update(state, batch.with_sequences(masked))


def get_config() -> rl4reason.Config:
  config = rl4reason.load_config("grpo_tiny")
  config.method, config.objective.normalisation = high_entropy_step, "token"
  return config
