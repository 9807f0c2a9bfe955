"""Turns structured observations into vectors, by a layout that a checkpoint can store."""

from typing import Any

import numpy as np

from rl4reason.runtime.errors import UserError

# For each part of an observation: the keys that lead to it, its count of numbers, and for a
# discrete part each number's first value and count of values.
Layout = list[dict[str, Any]]


def layout_of(space: Any, path: tuple[Any, ...] = ()) -> Layout:
  """Returns the layout of a Gymnasium space, which may nest `Dict` and `Tuple` spaces."""
  kind = type(space).__name__
  if kind in ("Dict", "Tuple"):
    parts = space.spaces.items() if kind == "Dict" else enumerate(space.spaces)
    return [x for key, part in parts if key != "action_mask" for x in layout_of(part, (*path, key))]
  if kind in ("Box", "MultiBinary"):
    return [{"path": list(path), "size": int(np.prod(space.shape))}]
  if kind in ("Discrete", "MultiDiscrete"):
    counts = np.ravel(space.n if kind == "Discrete" else space.nvec).tolist()
    starts = np.ravel(space.start).tolist()
    return [{"path": list(path), "size": len(counts), "counts": counts, "starts": starts}]
  raise UserError(
    f"MATWM cannot observe a {kind} space. It reads Box, Discrete, MultiDiscrete and MultiBinary "
    "spaces, and any Dict or Tuple of those."
  )


def width_of(layout: Layout) -> int:
  """Returns the length of the vectors that `flatten` makes."""
  return sum(sum(part["counts"]) if "counts" in part else part["size"] for part in layout)


def flatten(layout: Layout, observation: Any) -> np.ndarray:
  """Returns an observation as one vector, with each discrete value as a one-hot.

  Raises `ValueError`, `TypeError` or `LookupError` if the observation does not fit the layout.
  """
  pieces = []
  for part in layout:
    value = observation
    for key in part["path"]:
      value = value[key]
    numbers = np.asarray(value, np.float32).reshape(part["size"])
    if "counts" not in part:
      pieces.append(numbers)
      continue
    for number, start, count in zip(numbers, part["starts"], part["counts"], strict=True):
      pieces.append(np.arange(start, start + count) == number)
      if not pieces[-1].any():
        raise ValueError(f"{number:g} is not from {start} to {start + count - 1}")
  return np.concatenate(pieces, dtype=np.float32)
