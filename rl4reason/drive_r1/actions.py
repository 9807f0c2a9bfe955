"""Meta actions: a path in two words, by GPT-Driver's rules. Drive-R1's own are not published."""

import re
from typing import NamedTuple

import numpy as np

LATERAL = ("forward", "turn left", "turn right", "change lane left", "change lane right")
LONGITUDINAL = (
  *("stop", "deceleration to zero", "constant", "quick deceleration", "deceleration"),
  *("quick acceleration", "acceleration"),
)
MARKER = "Meta action: "

_STATED = re.compile(r"meta[ -]action:([^\n.<]{0,80})", re.IGNORECASE)


class MetaAction(NamedTuple):
  """A path in words: its steering, such as "turn left", and its change of speed."""

  lateral: str | None  # A car that stands has none.
  longitudinal: str | None

  def __str__(self) -> str:
    return MARKER + ", ".join(filter(None, self))


def meta_action(history: np.ndarray, path: np.ndarray) -> MetaAction:
  """Classifies a path [steps, 2], given the positions [past, 2] that came before it."""
  steps = np.linalg.norm(np.diff([*history[-1:], (0, 0), *path], axis=0), axis=1)
  first, last, x = steps[0], steps[-1], path[-1, 0]
  holds = (
    *(max(first, last) < 0.5, last < 0.5, abs(last - first) < 0.5),
    *(first > 2 * last, first > last, last > 2 * first, True),
  )
  longitudinal = LONGITUDINAL[holds.index(True)]
  if longitudinal == "stop":
    return MetaAction(None, longitudinal)
  if np.abs(path[:, 0]).max() < 2:
    return MetaAction("forward", longitudinal)
  kind, side = "turn" if abs(x) > 4 else "change lane", "left" if x < 0 else "right"
  return MetaAction(f"{kind} {side}", longitudinal)


def stated_action(thought: str) -> MetaAction | None:
  """Returns the last meta action that `thought` states, or None.

  A part that lists several labels counts as not stated, so guessing them all earns nothing.
  """
  if not (found := _STATED.findall(thought)):
    return None
  words = {" ".join(word.lower().split()) for word in found[-1].split(",")}
  parts = [words.intersection(labels) for labels in (LATERAL, LONGITUDINAL)]
  lateral, longitudinal = (part.pop() if len(part) == 1 else None for part in parts)
  if not (lateral or longitudinal):
    return None
  return MetaAction(None if longitudinal == "stop" else lateral, longitudinal)
