"""VILASR's three stages on 3 x 3 mazes, too short to learn much more than the form. No download."""

import dataclasses

import rl4reason


def get_config() -> rl4reason.Config:
  config = rl4reason.load_config("vilasr_mazes")
  config.steps, config.checkpoint_every, config.prompts_per_step = 80, 20, 8
  config.optimizer.learning_rate = 2e-5
  assert isinstance(config.data.train, rl4reason.Mazes) and isinstance(
    config.data.eval, rl4reason.Mazes
  )
  config.data.train = dataclasses.replace(config.data.train, count=256, held_out="walks")
  config.data.eval = dataclasses.replace(config.data.eval, count=32, held_out="walks")
  scratch = config.model.scratch
  scratch.layers, scratch.width, scratch.alphabet = 2, 32, "0123456789 \nABCD"
  # With an answer in one token, even a model that has learnt nothing is sometimes right.
  answers = [f"</think> Action: Answer\n<answer> {letter} </answer>" for letter in "ABCD"]
  scratch.phrases = [*scratch.phrases, *answers]
  config.stages = [
    rl4reason.Stage("cold_start", {"method": "sft", "optimizer.learning_rate": 1e-2}),
    # So short a cold start leaves no reflective sample to keep.
    rl4reason.Stage("rejection", {"objective": "rejection"}, steps=5),
    rl4reason.Stage("rl", {"objective.clip_high": 0.3}, steps=5),
  ]
  return config
