"""The chain of parities (AdaBack, arXiv:2506.18110).

Given bits X, write Y1 Z1 ... YL ZL, where each Y is free and Z_i = Z_(i-1) xor Y_i xor X_i.
"""

import dataclasses
import itertools
import operator
import random
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from rl4reason.data.example import Example
from rl4reason.rollouts.responses import Response
from rl4reason.runtime.settings import Probability

Split = Literal["drills", "train", "dev", "test"]

_SIZES = {"drills": 16384, "train": 1024, "dev": 256, "test": 512}


@dataclasses.dataclass(slots=True)
class Parity:
  """Rewards 0.9 if every Z follows from the response's own Y, and 0.1 for exactly 2L bits."""

  # The chance that a Y is drawn at random in the policy's place. At 0, as published, a policy
  # can copy Y = X, which keeps Z constant and earns full reward with no XOR at all.
  forced_share: Probability = 0.5

  def __call__(self, example: Example, response: Response) -> dict[str, float]:
    x, items = list(map(int, example.question.split())), response.text.split()
    if len(items) < 2 * len(x) or not set(items[: 2 * len(x)]) <= {"0", "1"}:
      return {"correct": 0.0}
    holds = items[: 2 * len(x)] == chain(x, list(map(int, items[: 2 * len(x) : 2]))).split()
    # A response is right only if its `correct` term is 1, so the format's share is taken back.
    return {"correct": float(holds), "format": 0.1 * (len(items) == 2 * len(x)) - 0.1 * holds}

  def can_grade(self, example: Example) -> bool:
    return set(example.question.split()) <= {"0", "1"}

  def reference_response(self, example: Example) -> str:
    """Returns a valid chain for the example's bits."""
    bits = list(map(int, example.question.split()))
    return chain(bits, bits)

  def script(self, example: Example, tokenizer: Any, rng: random.Random, *, every: bool) -> Any:
    """Returns the token to force at each position of a response, or -1 where the policy is free.

    Each Y is forced with probability `forced_share`. With `every`, all of them are.
    """
    y = _bits(rng, len(example.question.split()))
    tokens, ends = tokenizer.encode_with_ends(chain(y, y))
    forced = [4 * i for i in range(len(y)) if every or rng.random() < self.forced_share]
    places, script = np.searchsorted(ends, forced, "right"), np.full(len(tokens), -1, np.int32)
    script[places] = tokens[places]
    return script


def chain(x: Sequence[int], y: Sequence[int]) -> str:
  """Writes the valid chain "Y1 Z1 ... YL ZL" for input bits `x` and free bits `y`."""
  z = itertools.accumulate(map(operator.xor, x, y), operator.xor)
  return " ".join(str(bit) for pair in zip(y, z, strict=True) for bit in pair)


def parity(split: Split, length: int = 16) -> list[Example]:
  """Returns a split's problems. The warm-up's "drills" share inputs with "train" alone."""
  rng, examples = random.Random(split), list[Example]()
  while len(examples) < _SIZES[split]:
    x, y = _bits(rng, length), _bits(rng, length)
    home = {0: "dev", 1: "test"}.get(random.Random(str(x)).getrandbits(3), "train")
    if home == {"drills": "train"}.get(split, split):
      question = " ".join(map(str, x))
      trace = _drill(rng, x, y) if split == "drills" else chain(x, y)
      origin = f"parity:{split}, problem {len(examples) + 1}"
      examples.append(Example(question, "any valid chain", trace, origin=origin))
  return examples


def _drill(rng: random.Random, x: Sequence[int], y: Sequence[int]) -> str:
  """Writes a chain in which each Z is, at random, either X_i or Z_(i-1) xor Y_i.

  Neither is correlated with the right Z. A model so learns to attend to the bits that a step needs,
  as a pretrained one can, but does not learn the rule.
  """
  bits = [0]
  for x_i, y_i in zip(x, y, strict=True):
    bits += [y_i, rng.choice([x_i, bits[-1] ^ y_i])]
  return " ".join(map(str, bits[1:]))


def _bits(rng: random.Random, count: int) -> list[int]:
  return [rng.getrandbits(1) for _ in range(count)]
