"""A few steps of VILASR with SmolVLM on mazes of two moves, to try the real model on a CPU."""

import functools

import rl4reason


def short_mazes(count: int, seed: int) -> list[rl4reason.Example]:
  mazes = rl4reason.Mazes("train", 3, 20 * count, slips=0, seed=seed)()
  return [example for example in mazes if example.level == 2][:count]


def get_config() -> rl4reason.Config:
  config = rl4reason.Config(steps=24, checkpoint_every=12, prompts_per_step=1, samples_per_prompt=6)
  config.model.path = "HuggingFaceTB/SmolVLM-256M-Instruct"
  config.model.freeze_encoder, config.model.image_tokens = True, 64
  config.data.train = functools.partial(short_mazes, 32, 0)
  config.environment, config.reward = (
    rl4reason.Drawing(3, max_pixels=None),
    rl4reason.DrawingReward(),
  )
  sampling = config.sampling
  sampling.max_turn_tokens, sampling.max_new_tokens, sampling.max_observation_tokens = 110, 260, 256
  sampling.temperature, config.micro_batch_tokens = 0.7, 640
  cold_start = {"method": "sft", "data.train": functools.partial(short_mazes, 32, 1)}
  cold_start |= {"optimizer.learning_rate": 2e-4, "optimizer.warmup_steps": 2}
  config.stages = [
    rl4reason.Stage("cold_start", cold_start),
    rl4reason.Stage("rl", {"optimizer.learning_rate": 2e-6}, steps=3),
  ]
  return config
