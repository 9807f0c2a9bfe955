"""One moment of a drive. Positions are in metres, with x to the right and y forward."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rl4reason.data.example import Example
from rl4reason.runtime.errors import UserError

STEPS, PAST, STEP_SECONDS = 6, 4, 0.5


class Agents(NamedTuple):
  """The other road users at one moment."""

  boxes: np.ndarray  # [N, 5]: x, y, width, length, and the heading from the x axis.
  kinds: np.ndarray  # [N]: "vehicle", "pedestrian" or "other".


class Notes(NamedTuple):
  """What a long chain of thought says before its decision."""

  knowledge: str
  elements: str
  graph: str
  attributes: str


@dataclasses.dataclass(frozen=True, eq=False)
class Frame:
  """The car's past and future positions at one moment, with its surroundings and its images."""

  token: str
  history: np.ndarray  # [up to PAST, 2], oldest first, without the present at the origin.
  future: np.ndarray  # [up to STEPS, 2]
  agents: Callable[[int], Agents]  # Where others are after so many steps.
  images: Sequence[Any] = ()
  notes: Notes | None = None

  @property
  def last_step(self) -> np.ndarray:
    return -self.history[-1] if len(self.history) else np.zeros(2)

  def constant_velocity(self) -> np.ndarray:
    return np.arange(1, STEPS + 1)[:, None] * self.last_step


def frame_of(example: Example) -> Frame:
  """Returns the frame that an example carries, and raises `UserError` if it has none."""
  if not isinstance(frame := example.extra.get("frame"), Frame):
    raise UserError(f"{example} has no path to plan. Use rl4reason.NuScenes or rl4reason.Roads")
  return frame


def agents_of(boxes: Any, kinds: Sequence[str]) -> Agents:
  """Converts lists of boxes and kinds, which may be empty, to arrays."""
  return Agents(np.asarray(boxes, float).reshape(-1, 5), np.asarray(kinds, str))
