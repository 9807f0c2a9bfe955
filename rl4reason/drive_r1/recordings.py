"""Key frames with poses and boxes in the world, and the frames that follow from them."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rl4reason.drive_r1.frames import PAST, STEPS, Agents, Frame, agents_of

_VEHICLES = ("car", "truck", "bus", "trailer", "construction_vehicle", "bicycle", "motorcycle")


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
