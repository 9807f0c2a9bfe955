"""One moment of a drive. Positions are in metres, with x to the right and y forward."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rl4reason.data.example import Example
from rl4reason.runtime.errors import UserError

STEPS, PAST, STEP_SECONDS = 6, 4, 0.5

_VEHICLES = ("car", "truck", "bus", "trailer", "construction_vehicle", "bicycle", "motorcycle")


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


@dataclasses.dataclass(frozen=True, eq=False)
class KeyFrame:
  """An annotated moment of a recorded drive, in world coordinates."""

  token: str
  pose: np.ndarray  # [4, 4], from the lidar to the world.
  centres: np.ndarray  # [N, 3] in the world.
  headings: np.ndarray  # [N, 3], unit vectors in the world.
  sizes: np.ndarray  # [N, 2]: width and length.
  kinds: Sequence[str]
  image_paths: Mapping[str, str]  # By camera.


def frames_of(drive: Sequence[KeyFrame]) -> Iterator[Frame]:
  """Yields a frame in the car's own coordinates for each key frame of a time-ordered drive."""
  places = np.array([x.pose[:, 3] for x in drive])
  for i, now in enumerate(drive):
    inverse = np.linalg.inv(now.pose)
    seen = (places @ inverse.T)[:, :2]
    agents = functools.partial(_agents, drive[i : i + 1 + STEPS], inverse)
    yield Frame(now.token, seen[max(0, i - PAST) : i], seen[i + 1 : i + 1 + STEPS], agents)


def transform(translation: Any, quaternion: Any) -> np.ndarray:
  """Returns the rigid transform [4, 4] of a translation and a quaternion (w, x, y, z)."""
  w, x, y, z = np.asarray(quaternion, float) / np.linalg.norm(quaternion)
  cross, matrix = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]]), np.eye(4)
  matrix[:3, :3] += 2 * w * cross + 2 * cross @ cross
  matrix[:3, 3] = translation
  return matrix


def kind_of(name: str) -> str:
  """Maps a nuScenes category, by its full or short name, to "vehicle", "pedestrian" or "other"."""
  if name.startswith("vehicle") or name.endswith("_vehicle") or name in _VEHICLES:
    return "vehicle"
  return "pedestrian" if "pedestrian" in name else "other"


def _agents(ahead: Sequence[KeyFrame], inverse: np.ndarray, step: int) -> Agents:
  then, rotation = ahead[step], inverse[:3, :3].T
  centres, headings = then.centres @ rotation + inverse[:3, 3], then.headings @ rotation
  angles = np.arctan2(headings[:, 1], headings[:, 0])
  return agents_of(np.column_stack([centres[:, :2], then.sizes, angles]), then.kinds)
