"""Drive-R1's recipe on rendered roads, too short to learn much more than the form. No download."""

import dataclasses

import rl4reason


def get_config() -> rl4reason.Config:
  config = rl4reason.load_config("drive_r1_roads")
  config.steps, config.checkpoint_every, config.prompts_per_step = 80, 20, 8
  assert isinstance(config.data.train, rl4reason.Roads) and isinstance(
    config.data.eval, rl4reason.Roads
  )
  # So short a run would meet few exceptions, if they were rare.
  config.data.train = dataclasses.replace(config.data.train, count=256, exceptions=None)
  config.data.eval = dataclasses.replace(config.data.eval, count=16, exceptions=None)
  config.model.scratch.width, config.model.scratch.heads = 32, 8
  config.stages = [
    rl4reason.Stage("sft", {"method": "sft", "optimizer.learning_rate": 1e-2}),
    rl4reason.Stage("rl", {"objective.kl": 0.04}, steps=5),
  ]
  return config
