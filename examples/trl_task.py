"""The data and the rewards of a GRPO script for TRL. Nothing here knows of rl4reason."""

import random
import re
from typing import Any

SYSTEM = "Work it out, and put the final number between <answer> and </answer>."


def make_rows(count: int, seed: int = 0) -> list[dict[str, Any]]:
  """Returns rows with a conversational prompt, as `datasets.Dataset.from_list` takes them."""
  rng, rows = random.Random(seed), []
  for _ in range(count):
    a, b = rng.randint(1, 9), rng.randint(1, 9)
    prompt = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": f"{a} + {b}?"}]
    rows.append({"prompt": prompt, "solution": str(a + b)})
  return rows


def accuracy_reward(completions: list[Any], solution: list[str], **kwargs: Any) -> list[float]:
  """Gives 1 if the last number is the solution."""
  numbers = [re.findall(r"\d+", completion[0]["content"])[-1:] for completion in completions]
  return [float(found == [gold]) for found, gold in zip(numbers, solution, strict=True)]


def brevity_reward(completions: list[Any], **kwargs: Any) -> list[float | None]:
  """Gives more for fewer characters, and does not apply to a completion without a number."""
  texts = [completion[0]["content"] for completion in completions]
  return [10 / (10 + len(text)) if re.search(r"\d", text) else None for text in texts]
