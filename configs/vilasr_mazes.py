"""VILASR's three stages on 3 x 3 mazes, with a small model from scratch. No download."""

import dataclasses

import rl4reason


def get_config(size: int = 3, *, draws: bool = True) -> rl4reason.Config:
  """Without `draws`, the model thinks in words alone, and stage 2 keeps every right answer."""
  mazes = rl4reason.Mazes("train", size, 4096, compact=True, held_out="layouts")
  mazes.drawn, mazes.coordinates = draws, not draws
  if size == 3:
    # With 1,536 traces, the cold start alone solves 99% of the mazes and leaves RL nothing to do.
    steps, trace_count = 700, 384
    first_rate, later_rate = 2e-3 if draws else 5e-4, 5e-5  # `make bench-mazes` chose these.
  else:
    steps, trace_count = 1400, 8192
    first_rate, later_rate = 1e-3, 2e-5
  if not draws:
    steps *= 3  # Its steps are cheaper, and it must get no less compute than the model that draws.
  config = rl4reason.Config(steps, checkpoint_every=200, prompts_per_step=16)
  config.data.train = mazes
  config.data.eval = dataclasses.replace(mazes, split="test", count=512)  # Tuned on "dev".
  if draws:
    config.environment = rl4reason.Drawing(2 * size + 4, max_pixels=None, stroke=mazes.stroke)
  config.reward = rl4reason.DrawingReward()
  scratch = config.model.scratch
  scratch.layers, scratch.heads, scratch.rope_theta = 3, 4, 1000.0
  scratch.image_size, scratch.image_mean, scratch.phrases = 16 * size, 1.0, mazes.phrases()
  config.sampling.max_new_tokens, config.sampling.max_rows = 20 * (2 * size + 4), 256
  config.sampling.max_turn_tokens = 24 if draws else None
  config.mini_batches, config.micro_batch_tokens = 1, 1024
  # At 1e-4, a few steps on the few reflective samples undo the cold start.
  config.optimizer.learning_rate, config.optimizer.b2 = later_rate, 0.95
  config.evaluation.every = 0

  # If every image has all four letters, a first, unfocused look teaches the model nothing.
  traces = dataclasses.replace(mazes, count=trace_count, hidden_letters=0.5, seed=1)
  cold_start = {"method": "sft", "data.train": traces}
  cold_start |= {"optimizer.learning_rate": first_rate, "optimizer.warmup_steps": 30}
  cold_start |= {"optimizer.schedule": "linear", "optimizer.decay_steps": steps}
  rejection = {"objective": "rejection", "reward.reflective_only": draws}
  rl = {"objective.clip_high": 0.3}
  stages = [
    rl4reason.Stage("cold_start", cold_start),
    rl4reason.Stage("rejection", rejection, steps=8),
    rl4reason.Stage("rl", rl, steps=32),
  ]
  if size > 3:
    # A pretrained model can read. On larger mazes, this one would never learn to from the traces.
    reading = {"method": "sft", "prompts_per_step": 32, "optimizer.warmup_steps": 30}
    reading |= {"data.train": dataclasses.replace(traces, finished=True, seed=2)}
    reading |= {"optimizer.learning_rate": 1e-3}
    stages.insert(0, rl4reason.Stage("reading", reading, steps=256))
  config.stages = stages
  return config
