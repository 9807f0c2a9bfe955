"""The families of questions that need depth, or a camera's calibration."""

import math
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageOps

from rl4reason.robo2vlm import pictures
from rl4reason.robo2vlm.asking import Asking, Question, Skip
from rl4reason.robo2vlm.episode import Camera

_TRIES, _DEPTHS, _GAPS = 100, (0.1, 5.0), (0.05, 0.02, 0.01)  # In metres.
_CLEARANCE, _THICKNESS = 0.05, 0.15  # From either end of a reach; of what the camera sees.
_REACH = 0.06  # How far the gripper's own surface may lie from its recorded position.
_MARKS = len(pictures.COLOURS)


def relative_depth(asking: Asking) -> Iterator[Question]:
  """Asks which of five dots is closest to the camera, or farthest from it."""
  if not (cameras := [x for x in asking.episode.cameras if x.depth]):
    raise Skip("it needs depth")
  for step in asking.spread(asking.steps("pre_grasp", "immobilization"), asking.count):
    camera = asking.rng.choice(cameras)
    image, depth = _with_depth(asking, camera, step)
    for gap in np.repeat(_GAPS, _TRIES):
      points = _scattered(asking, image, [])
      depths = np.array([depth[int(y), int(x)] for x, y in points])
      in_range = ((depths > _DEPTHS[0]) & (depths < _DEPTHS[1])).all()
      if len(points) == _MARKS and in_range and np.diff(np.sort(depths)).min() >= gap:
        word, index = asking.rng.choice(
          [("nearest to", depths.argmin()), ("farthest from", depths.argmax())]
        )
        colours = _colours(asking)
        shown = pictures.dotted(image, points, colours)
        yield asking.question(f"Which dot is {word} the camera?", shown, colours[index], colours)
        break


def relative_direction(asking: Asking) -> Iterator[Question]:
  """Asks on which side the object lies. Half the images are mirrored, to balance the sides."""
  camera, track = asking.rng.choice(_tracks(asking))
  steps, contact = _approach(asking)
  image = asking.view(camera, 0)
  apart = (np.abs(track - track[contact])[:, :2] > np.multiply((2, 1), pictures.radius(image))).all(
    1
  )
  clear = [t for t in steps if apart[t] and _is_inside(image, track[[t, contact]])]
  for step in asking.spread(clear, asking.count):
    image, is_left = asking.view(camera, step), track[contact, 0] < track[step, 0]
    if asking.rng.random() < 0.5:
      image, is_left = ImageOps.mirror(image), not is_left
    height = "Higher" if track[contact, 1] < track[step, 1] else "Lower"
    choices = [f"{height} and to the {side}" for side in ("right", "left")]
    text = f"In this image, where is {asking.target}, as seen from the gripper's place?"
    yield asking.question(text, image, choices[int(is_left)], choices)


def object_reachable(asking: Asking) -> Iterator[Question]:
  """Asks whether anything blocks the straight way from the gripper to the object."""
  if not (cameras := [camera for camera, _ in _tracks(asking) if camera.depth]):
    raise Skip("it needs depth")
  steps, contact = _approach(asking)
  answers: dict[str, list[int]] = {"Yes": [], "No": []}
  for step in asking.spread(steps, 8 * asking.count):
    if (blocked := _is_blocked(asking, cameras, step, contact)) is not None:
      answers["Yes" if blocked else "No"].append(step)
  for answer, step, choices in asking.balanced(answers):
    text = f"Does anything block the straight way from the gripper to {asking.target}?"
    yield asking.question(text, asking.grid(step), answer, choices)


def multi_view_correspondence(asking: Asking) -> Iterator[Question]:
  """Asks which point in one camera's image matches a marked point in another's."""
  if len(tracks := _tracks(asking)) < 2:
    raise Skip("it needs two fixed cameras with their calibration")
  steps = asking.spread(asking.steps(), 4 * asking.count)
  seen = [t for t in steps if all(_shows_the_gripper(asking, x, t, y[t]) for x, y in tracks)]
  for step in asking.spread(seen, asking.count):
    pair = asking.rng.sample(tracks, 2)
    left, right = (asking.view(camera, step) for camera, _ in pair)
    here, there = (track[step, :2] for _, track in pair)
    points, colours = _scattered(asking, right, [there]), _colours(asking)
    if _is_inside(left, here) and _is_inside(right, there) and len(points) == _MARKS:
      halves = [pictures.dotted(left, [here], ["Red"]), pictures.dotted(right, points, colours)]
      text = "Which dot in the right view marks the same place as the dot in the left view?"
      yield asking.question(text, pictures.tiled(halves, ["", ""]), colours[0], colours)


def action_direction(asking: Asking) -> Iterator[Question]:
  """Asks which of five arrows shows where the gripper moves next."""
  camera, track = asking.rng.choice(_tracks(asking))
  stride, image = asking.episode.stride, asking.view(camera, 0)
  motion = (track[stride:, :2] - track[:-stride, :2]) @ [1, 1j]
  moving = [t for t in asking.steps() if t < len(motion) and abs(motion[t]) > 0.5]
  for step in asking.spread([t for t in moving if _is_inside(image, track[t])], asking.count):
    # Five of twelve evenly spaced directions, so that the true one stands out in no way.
    turns = np.radians([0, *asking.rng.sample(range(30, 360, 30), _MARKS - 1)])
    colours, angles = _colours(asking), np.angle(motion[step]) + turns
    shown = pictures.with_arrows(asking.view(camera, step), track[step, :2], angles, colours)
    text = f"{asking.task} Which arrow shows where the gripper moves next?"
    yield asking.question(text, shown, colours[0], colours)


def trajectory_understanding(asking: Asking) -> Iterator[Question]:
  """Asks which instruction a drawn path follows. The wrong choices come from other episodes."""
  camera, track = asking.rng.choice(_tracks(asking))
  own, image = asking.episode.instruction.strip(), asking.view(camera, 0)
  others = {x.casefold(): x for x in asking.other_instructions() if x} if own else {}
  others.pop(own.casefold(), None)
  if not others:
    raise Skip("it needs episodes with different instructions")
  if len(path := np.array([x[:2] for x in track if _is_inside(image, x)])) > len(track) / 2:
    wrong = asking.rng.sample(sorted(others.values()), min(4, len(others)))
    text = "The line is the gripper's path, from green to red. Which instruction does it follow?"
    yield asking.question(text, pictures.with_path(image, path), own, [own, *wrong])


def _tracks(asking: Asking) -> list[tuple[Camera, np.ndarray]]:
  """Returns each calibrated, fixed camera with the gripper's column, row and depth [T, 3]."""
  cameras, position = asking.episode.cameras, asking.episode.position
  fixed = [(x, x.calibration) for x in cameras if x.calibration and not x.on_wrist]
  if not fixed:
    raise Skip("it needs a camera's calibration (see --calibration)")
  if position is None:
    raise Skip("it needs the gripper's position (see --position)")
  return [(camera, calibration.seen(position)) for camera, calibration in fixed]


def _approach(asking: Asking) -> tuple[list[int], int]:
  """Returns the steps before the first contact, and that step, which locates the object."""
  if (contact := next((x.first for x in asking.spans if x.phase == "contact"), None)) is None:
    raise Skip("nothing is grasped")
  return [step for step in asking.steps("pre_grasp") if step < contact], contact


def _shows_the_gripper(asking: Asking, camera: Camera, step: int, place: np.ndarray) -> bool:
  """Returns whether the camera sees the gripper at `place`: its column, row and depth.

  Between open fingers, that pixel shows whatever is behind them. Without depth, this returns true.
  """
  if not camera.depth:
    return True
  image, depth = _with_depth(asking, camera, step)
  return _is_inside(image, place) and abs(depth[int(place[1]), int(place[0])] - place[2]) < _REACH


def _is_blocked(asking: Asking, cameras: list[Camera], step: int, contact: int) -> bool | None:
  """Returns whether depth shows an obstacle on the gripper's way, or None if it cannot tell.

  A point of the way is free if any camera sees past it. It is blocked if it lies just behind a
  surface for every camera, since for one alone it may only be hidden.
  """
  assert asking.episode.position is not None
  start, end = asking.episode.position[[step, contact]]
  if (margin := _CLEARANCE / max(math.dist(start, end), 1e-6)) > 0.4:
    return None
  way, by_camera = start + np.linspace(margin, 1 - margin, 64)[:, None] * (end - start), []
  for camera in cameras:
    assert camera.calibration
    seen, (image, depth) = camera.calibration.seen(way), _with_depth(asking, camera, step)
    if _is_inside(image, seen):
      surface = depth[seen[:, 1].astype(int), seen[:, 0].astype(int)]
      by_camera.append(seen[:, 2] - np.where(surface > 0, surface, np.nan))
  if not by_camera:
    return None
  behind = np.stack(by_camera)
  if ((behind > _GAPS[-1]) & (behind < _THICKNESS)).all(0).any():
    return True
  return False if (behind < 0).any(0).all() else None


def _with_depth(asking: Asking, camera: Camera, step: int) -> tuple[Image.Image, np.ndarray]:
  assert camera.depth
  image, depth = asking.view(camera, step), Image.fromarray(np.float32(camera.depth(step)))
  return image, np.asarray(depth.resize(image.size, Image.Resampling.NEAREST))


def _is_inside(image: Image.Image, points: np.ndarray) -> bool:
  margin, places = pictures.radius(image), points[..., :2]
  return bool(((places >= margin) & (places < np.subtract(image.size, margin))).all())


def _scattered(asking: Asking, image: Image.Image, points: list[np.ndarray]) -> list[np.ndarray]:
  """Adds random points that do not touch each other, until there are five."""
  margin = pictures.radius(image)
  for _ in range(_TRIES):
    point = np.array([asking.rng.uniform(margin, side - margin) for side in image.size])
    if len(points) < _MARKS and all(np.linalg.norm(point - x) > 4 * margin for x in points):
      points = [*points, point]
  return points


def _colours(asking: Asking) -> list[str]:
  return asking.rng.sample(list(pictures.COLOURS), _MARKS)
