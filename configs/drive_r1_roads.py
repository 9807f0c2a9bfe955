"""Drive-R1's recipe on rendered roads, with a small model from scratch. No download."""

import dataclasses

import rl4reason


def get_config() -> rl4reason.Config:
  roads = rl4reason.Roads("train", 4096, exceptions=0.1)
  config = rl4reason.Config(steps=800, checkpoint_every=200, prompts_per_step=16)
  config.samples_per_prompt, config.reward = 8, rl4reason.DrivingReward()
  config.data.train = dataclasses.replace(roads, hidden_history=0.05)  # For the shortcut test.
  config.data.eval = dataclasses.replace(roads, split="test", count=1024)  # Tuned on "dev".
  scratch = config.model.scratch
  scratch.layers, scratch.heads, scratch.rope_theta = 2, 4, 1000.0
  scratch.image_size, scratch.image_mean, scratch.phrases = roads.pixels, 1.0, roads.phrases()
  config.sampling.max_new_tokens, config.sampling.max_rows = 48, 256
  # At 1, stray digits decide the rewards, and the greedy plans gain nothing.
  config.sampling.temperature = 0.5
  config.optimizer.learning_rate, config.optimizer.b2 = 1.5e-4, 0.95
  config.evaluation.every = 0

  sft = {"method": "sft", "optimizer.learning_rate": 1.5e-3, "optimizer.warmup_steps": 30}
  sft |= {"optimizer.schedule": "linear", "optimizer.decay_steps": 800}
  rl = {"data.train": dataclasses.replace(roads, seed=1), "prompts_per_step": 24}
  rl |= {"optimizer.schedule": "linear", "optimizer.decay_steps": 120, "optimizer.warmup_steps": 10}
  config.stages = [
    rl4reason.Stage("sft", sft),
    rl4reason.Stage("rl", rl, steps=120),
  ]
  return config
