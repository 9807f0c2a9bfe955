"""Replay: each step trains on its own groups, and again on those of the step before."""

from typing import Any

import rl4reason


def replay_step(run: rl4reason.StepContext, state: rl4reason.TrainState) -> Any:
  scored = run.collect(state)
  earlier, run.memory["last"] = run.memory.get("last", []), list(scored)
  # The earlier groups are off-policy, so `prepare` gives them their old log-probabilities.
  batch = run.learner.prepare(state, run.learner.make_batch([*scored, *earlier]))
  return run.update(state, batch)


def get_config() -> rl4reason.Config:
  config = rl4reason.load_config("grpo_tiny")
  config.method = replay_step
  return config
