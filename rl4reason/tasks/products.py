"""Products of three digits by one. A guess is hardly ever right, even in 64 tries."""

import random
from typing import Literal

from rl4reason.data.example import Example

_SPLITS = {"dev": slice(512), "test": slice(512, 1024), "train": slice(1024, None)}

ALPHABET = "0123456789*\n"


def products(split: Literal["train", "dev", "test"]) -> list[Example]:
  """Returns a split of all 7,200 problems, such as "417*6". The trace is the product alone."""
  pairs = [(a, b) for a in range(100, 1000) for b in range(2, 10)]
  random.Random(0).shuffle(pairs)
  return [
    Example(f"{a}*{b}", str(a * b), str(a * b), origin=f"products:{split}, problem {number}")
    for number, (a, b) in enumerate(pairs[_SPLITS[split]], 1)
  ]
