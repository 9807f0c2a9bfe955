"""A method of `interfaces.py` through the real training loop, a step a turn."""

from typing import Any
from unittest import mock

import numpy as np
from PIL import Image

import rl4reason
from benchmarks.speed.turns import Turns
from rl4reason.runtime import settings
from rl4reason.training import run


def _examples(workload: dict[str, Any], count: int) -> list[rl4reason.Example]:
  """Returns the examples of one step, which every step repeats. Images are new in each step."""
  if workload["name"] != "vision":
    return [rl4reason.Example(**row) for row in workload["rows"][:count]]
  shape = count * workload["steps"], 64, 64, 3
  return [
    rl4reason.Example("Which arm holds it?", "A", "Answer: A", images=[Image.fromarray(x)])
    for x in np.random.default_rng(count).integers(256, size=shape, dtype=np.uint8)
  ]


def _config(workload: dict[str, Any], size: dict[str, int]) -> rl4reason.Config:
  config = rl4reason.Config(steps=workload["steps"], prompts_per_step=size["problems"])
  config.model.path, config.data.train = workload["model"], _examples(workload, size["problems"])
  config.model.dtype = workload["precision"]
  config.reward = lambda example, response: float(response.tokens.sum() % 97)
  sampled: dict[str, Any] = {"prompt.template": "raw", "sampling.ignore_stop_tokens": True}
  sampled["sampling.max_new_tokens"] = size.get("new_tokens")
  changes: dict[str, dict[str, Any]] = {
    "sft": {"method": "sft", "prompt.template": "raw"},
    "lora": {"method": "sft", "prompt.template": "raw", "model.lora_rank": 16},
    "ppo": sampled
    | {"objective": rl4reason.Objective.named("ppo"), "samples_per_prompt": size.get("samples")},
    "es": sampled
    | {"method": "es", "es.population": size.get("members"), "sampling.temperature": 0.0},
    "vision": {"method": "sft", "model.lora_rank": 16, "model.freeze_encoder": True}
    | {"model.image_tokens": 64},
  }
  settings.override(config, changes[workload["name"]])
  return config


def main() -> None:
  turns, take_step = Turns(f"rl4reason {rl4reason.__version__}"), run.take_step

  def take_step_and_pause(*args: Any) -> Any:
    result = take_step(*args)
    turns.pause()
    return result

  turns.pause()
  with mock.patch.object(run, "take_step", take_step_and_pause):
    for number, size in enumerate(turns.workload["sizes"]):
      rl4reason.train(_config(turns.workload, size), turns.workdir / str(number))


if __name__ == "__main__":
  main()
