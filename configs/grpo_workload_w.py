"""Workload W, the speed benchmark: 4 prompts of 96 tokens x 8 samples, 64 new tokens.

Every row runs to full length and has a non-zero advantage, so no work can be skipped.
"""

import random
from collections.abc import Sequence

import rl4reason

# Each is one token of SmolLM2's, with a space before it.
_WORDS = ("one", "two", "three", "and", "plus", "apples", "the", "of", "has", "more", "is", "each")


def prompts() -> list[rl4reason.Example]:
  rng = random.Random(0)
  return [rl4reason.Example(" " + " ".join(rng.choices(_WORDS, k=96)), "0") for _ in range(64)]


@rl4reason.GroupReward
def alternating(example: rl4reason.Example, responses: Sequence[rl4reason.Response]) -> list[float]:
  return [index % 2 for index in range(len(responses))]


def get_config() -> rl4reason.Config:
  config = rl4reason.Config(steps=4, prompts_per_step=4, samples_per_prompt=8, reward=alternating)
  config.micro_batch_tokens = 2432
  config.model.path = "HuggingFaceTB/SmolLM2-135M"
  config.data.train = prompts
  config.prompt.template = "raw"
  config.sampling.max_new_tokens = 64
  config.sampling.ignore_stop_tokens = True
  return config
