"""The order in which examples are drawn."""

import functools

import numpy as np


def draw(size: int, seed: int, position: int, count: int) -> list[int]:
  """Returns `count` indices from `position` on, in endless shuffled epochs over `size` examples.

  The position is the only state, so a resumed run neither repeats nor skips an example.
  """
  places = (divmod(i, size) for i in range(position, position + count))
  return [int(_epoch(size, seed, epoch)[offset]) for epoch, offset in places]


@functools.lru_cache(maxsize=2)
def _epoch(size: int, seed: int, epoch: int) -> np.ndarray:
  # RandomState's streams are frozen across NumPy releases; Generator's are not.
  return np.random.RandomState([seed, epoch]).permutation(size)
