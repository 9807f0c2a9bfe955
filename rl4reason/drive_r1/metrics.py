"""Open-loop L2 and collision rate under the two protocols that papers use, which differ twofold."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from PIL import Image, ImageDraw

from rl4reason.drive_r1.frames import STEPS, Agents, Frame

Protocol = Literal["st_p3", "uniad"]
PROTOCOLS: tuple[Protocol, ...] = ("st_p3", "uniad")

_OBSTACLES = {"st_p3": ("vehicle", "pedestrian"), "uniad": ("vehicle",)}
_CELL, _CELLS = 0.5, 200
# The ego car's cells when its waypoint is the origin. Both protocols leave it unrotated.
_ROWS, _COLUMNS = np.arange(97, 105), np.arange(98, 102)


def distances(frame: Frame, plan: np.ndarray) -> np.ndarray:
  """Returns the plan's error in metres at each step [STEPS], with zeros after the drive's end."""
  known = len(frame.future)
  return np.pad(np.linalg.norm(plan[:known] - frame.future, axis=1), (0, STEPS - known))


def collisions(frame: Frame, plan: np.ndarray, protocol: Protocol) -> np.ndarray:
  """Returns whether the plan collides at each step [STEPS], unless the true path does too."""
  found = np.zeros(STEPS, bool)
  for step, truth in enumerate(frame.future):
    boxes = _obstacles(frame.agents(step + 1), protocol)
    found[step] = _hits(boxes, plan[step]) and not _hits(boxes, truth)
  return found


def by_horizon(steps: np.ndarray, protocol: Protocol) -> np.ndarray:
  """Reduces per-step metrics [..., STEPS] to those at 1, 2 and 3 seconds [..., 3].

  UniAD takes the step at each horizon, and ST-P3 averages all the steps up to it.
  """
  if protocol == "st_p3":
    steps = steps.cumsum(-1) / np.arange(1, STEPS + 1)
  return steps[..., 1::2]


def scores(frames: Sequence[Frame], plans: Sequence[np.ndarray], protocol: Protocol) -> Any:
  """Returns the mean L2 error and collision rate of the plans, overall and at each horizon.

  UniAD's protocol keeps frames near the end of a drive, and ST-P3's leaves them out. The result is
  None if no frame is left.
  """
  pairs = zip(frames, plans, strict=True)
  kept = [x for x in pairs if protocol == "uniad" or len(x[0].future) == STEPS]
  if not kept:
    return None
  means = {
    "l2": np.mean([distances(*x) for x in kept], 0),
    "collision_percent": 100 * np.mean([collisions(*x, protocol) for x in kept], 0),
  }
  metrics: dict[str, Any] = {"frames": len(kept)}
  for name, steps in means.items():
    horizons = by_horizon(steps, protocol)
    metrics |= {name: float(horizons.mean()), f"{name}_by_second": horizons.round(6).tolist()}
  return metrics


def corners(boxes: np.ndarray) -> np.ndarray:
  """Returns the corners [N, 4, 2] of boxes [N, 5]."""
  x, y, width, length, heading = boxes.T[..., None]
  local = (length * [1, 1, -1, -1] + 1j * width * [1, -1, -1, 1]) / 2
  placed = x + 1j * y + local * np.exp(1j * heading)
  return np.stack([placed.real, placed.imag], -1)


def _obstacles(agents: Agents, protocol: Protocol) -> np.ndarray:
  return agents.boxes[np.isin(agents.kinds, _OBSTACLES[protocol])]


def _hits(boxes: np.ndarray, point: np.ndarray) -> bool:
  columns, rows = (
    np.clip((x / _CELL + cells).astype(int), 0, _CELLS - 1)
    for x, cells in zip(point, (_COLUMNS, _ROWS), strict=True)
  )
  outlines = np.round(corners(boxes) / _CELL + _CELLS / 2)
  reach = (outlines.max(1) >= (columns[0], rows[0])) & (outlines.min(1) <= (columns[-1], rows[-1]))
  if not (near := reach.all(1)).any():
    return False
  pen = ImageDraw.Draw(grid := Image.new("L", (_CELLS, _CELLS)))
  for outline in outlines[near]:
    pen.polygon(outline.ravel().tolist(), 1)
    pen.line([*outline.ravel().tolist(), *outline[0].tolist()], 1)  # As OpenCV's fillPoly does.
  return bool(np.asarray(grid)[np.ix_(rows, columns)].any())
