"""Checks Robo2VLM's answers on Meta-World against the simulator's state, which it never reads.

The questions are made again, with a note of which frames and marks each one shows. MuJoCo then
answers them from its contacts, its rays and its own cameras.
"""

import collections
import contextlib
import dataclasses
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import mujoco
import numpy as np

from examples.robots import record_metaworld as recording
from rl4reason.robo2vlm import pictures
from rl4reason.robo2vlm.asking import NONE_OF_THESE, Asking, Question, Skip
from rl4reason.robo2vlm.episode import Episode
from rl4reason.robo2vlm.phases import spans_of
from rl4reason.robo2vlm.questions import FAMILIES

_VISIBLE = np.array([1, 1, 1, 0, 0, 0], np.uint8)  # The groups of geoms that are rendered.
_OPEN_METRES, _MOVES_METRES, _PATH_PIXELS = 0.075, 0.002, 3


class Shown(NamedTuple):
  """A question, with the camera and the step of each of its frames, and what was drawn on them."""

  question: Question
  frames: list[tuple[str, int]]
  marks: list[Any]  # The arguments, after the image, of each call that drew.
  is_mirrored: bool


class Scene:
  """An episode in the simulator."""

  def __init__(self, state: Path) -> None:
    self.true = dict(np.load(state))
    self._env = recording.simulator(task := str(self.true["task"]))[0]
    self._env.model.body_pos[:] = self.true["bodies"]
    self.instruction = (recording.TASKS["train"] | recording.TASKS["test"])[task]
    frames = [self._hand(step) for step in range(len(self.true["qpos"]))]
    self.gripper, self.gap, self.holds = map(np.array, zip(*frames, strict=True))

  def phase(self, step: int) -> str:
    """Returns the first word of what the robot is doing, as a choice has it."""
    if self.holds[step]:
      return "Holding"
    before, is_ajar = max(0, step - 1), self.gap[step] < self.gap[0] - _MOVES_METRES
    opens = self.gap[step] > self.gap[before] + _MOVES_METRES
    if is_ajar and self.true["closes"][before] and not opens:
      return "Closing"
    if not self.holds[:step].any():
      return "Approaching"
    return "Releasing" if is_ajar else "Moving"

  def pixel(self, camera: str, point: np.ndarray) -> np.ndarray:
    """Returns the column and the row at which a camera sees a point."""
    place, axes, focal = self._camera(camera)
    x, y, z = (point - place) @ axes
    return np.array([recording.WIDTH / 2 - focal * x / z, recording.HEIGHT / 2 + focal * y / z])

  def surface(self, camera: str, step: int, pixel: np.ndarray) -> tuple[float, np.ndarray]:
    """Returns the depth of what a pixel shows, and that point."""
    place, axes, focal = self._camera(camera)
    x, y = (pixel - (recording.WIDTH / 2, recording.HEIGHT / 2)) / focal
    depth = self._ray(step, place, way := axes @ (x, -y, -1))[0]
    return depth, place + depth * way

  def is_blocked(self, step: int) -> bool:
    """Returns whether the way to the object meets anything but the robot and that object."""
    start, way = self.gripper[step], self.true["objects"][step] - self.gripper[step]
    share, geom = self._ray(step, start, way)
    model = self._env.model
    is_fixed = geom >= 0 and model.body_weldid[model.geom_bodyid[geom]] == 0
    return bool(is_fixed and share < 1)

  def _go_to(self, step: int) -> Any:
    self._env.data.qpos[:] = self.true["qpos"][step]
    mujoco.mj_fwdPosition(self._env.model, self._env.data)
    return self._env.data

  def _hand(self, step: int) -> tuple[np.ndarray, float, bool]:
    """Returns the gripper's place, its opening, and whether both fingers touch one loose body."""
    data, model = self._go_to(step), self._env.model
    touched = collections.defaultdict(set)
    for pair in model.geom_bodyid[data.contact.geom]:
      for own, other in (pair, pair[::-1]):
        if model.body_weldid[other] and (name := model.body(own).name).endswith(("pad", "claw")):
          touched[name[:4]].add(model.body_weldid[other])
    gap = np.linalg.norm(data.body("leftclaw").xpos - data.body("rightclaw").xpos)
    return self._env.tcp_center, float(gap), bool(touched["left"] & touched["righ"])

  def _camera(self, name: str) -> tuple[np.ndarray, np.ndarray, float]:
    own = recording.CAMERAS[name][0]
    camera, degrees = self._env.data.camera(own), self._env.model.camera(own).fovy[0]
    focal = recording.HEIGHT / 2 / np.tan(np.radians(degrees) / 2)
    return camera.xpos.copy(), camera.xmat.reshape(3, 3), focal

  def _ray(self, step: int, start: np.ndarray, way: np.ndarray) -> tuple[float, int]:
    geom = np.zeros(1, np.int32)
    length = mujoco.mj_ray(self._env.model, self._go_to(step), start, way, _VISIBLE, 1, -1, geom)
    return length, int(geom[0])


def _yes(condition: Any) -> str:
  return "Yes" if condition else "No"


def _next_phase(scene: Scene, shown: Shown) -> str | None:
  phases = map(scene.phase, range(shown.frames[0][1], len(scene.gap)))
  return next(itertools.islice((x for x, _ in itertools.groupby(phases)), 1, None), None)


def _goal(scene: Scene, shown: Shown) -> str | None:
  done = [n for n, (_, step) in enumerate(shown.frames, 1) if scene.true["done"][step]]
  return f"Frame {done[0]}" if len(done) == 1 else None


def _order(scene: Scene, shown: Shown) -> str:
  return ", ".join(str(n + 1) for n in np.argsort([step for _, step in shown.frames]))


def _direction(scene: Scene, shown: Shown) -> str:
  camera, step = shown.frames[0]
  there, here = (scene.pixel(camera, x[step]) for x in (scene.true["objects"], scene.gripper))
  height = "Higher" if there[1] < here[1] else "Lower"
  return f"{height} and to the {'left' if (there[0] < here[0]) != shown.is_mirrored else 'right'}"


def _depth(scene: Scene, shown: Shown) -> str:
  points, colours = shown.marks[0]
  depths = [scene.surface(*shown.frames[0], x)[0] for x in points]
  return colours[(np.argmin if "nearest" in shown.question.text else np.argmax)(depths)]


def _match(scene: Scene, shown: Shown) -> str:
  ((here,), _), (points, colours) = shown.marks
  there = scene.pixel(shown.frames[1][0], scene.surface(*shown.frames[0], here)[1])
  return colours[np.linalg.norm(points - there, axis=1).argmin()]


def _path(scene: Scene, shown: Shown) -> str | None:
  true = np.array([scene.pixel(shown.frames[0][0], x) for x in scene.gripper])
  apart = np.linalg.norm(shown.marks[-1][0][:, None] - true, axis=-1).min(1)
  return scene.instruction if apart.max() < _PATH_PIXELS else None


def _arrow(scene: Scene, shown: Shown) -> str:
  (camera, step), (_, angles, colours) = shown.frames[0], shown.marks[0]
  now, then = (scene.pixel(camera, x) @ [1, 1j] for x in scene.gripper[step : step + 2])
  return colours[np.cos(angles - np.angle(then - now)).argmax()]


# Each returns the start of the true answer, or None if no answer is true.
_TRUTHS: dict[str, Callable[[Scene, Shown], str | None]] = {
  "vqa_robot_gripper_open": lambda x, shown: _yes(x.gap[shown.frames[0][1]] > _OPEN_METRES),
  "is_stable_grasp": lambda x, shown: _yes(x.holds[shown.frames[0][1]]),
  "vqa_action_understanding": lambda x, shown: x.phase(shown.frames[0][1]),
  "vqa_next_action": _next_phase,
  "vqa_task_success_state": lambda x, shown: _yes(x.true["done"][shown.frames[0][1]]),
  "vqa_goal_configuration": _goal,
  "vqa_temporal_sequence": _order,
  "vqa_object_reachable": lambda x, shown: _yes(x.is_blocked(shown.frames[0][1])),
  "vqa_relative_direction": _direction,
  "vqa_relative_depth": _depth,
  "vqa_multi_view_correspondence": _match,
  "vqa_trajectory_understanding": _path,
  "vqa_action_direction_selection": _arrow,
}


def _watched(asking: Asking, family: Callable[[Asking], Iterator[Question]]) -> Iterator[Shown]:
  """Yields a family's questions. An image's `info` names its frame, and survives a copy."""
  calls = list[tuple[str, Any]]()

  def noting(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
      result = function(*args)
      calls.append((name, args))
      return result

    return call

  names = ("tiled", "dotted", "with_arrows", "with_path")
  noted: dict[str, Any] = {x: noting(x, getattr(pictures, x)) for x in names}
  with (
    mock.patch.multiple(pictures, **noted),
    mock.patch("PIL.ImageOps.mirror", noting("mirror", pictures.ImageOps.mirror)),
    contextlib.suppress(Skip),
  ):
    for question in family(asking):
      by_name = dict(calls)
      tiles = by_name["tiled"][0] if "tiled" in by_name else [question.image]
      marks = [args[1:] for name, args in calls if name in names[1:]]
      yield Shown(question, [x.info["frame"] for x in tiles], marks, "mirror" in by_name)
      calls.clear()


def agreement(
  name: str, episode: Episode, state: Path, others: Sequence[str], per_answer: int
) -> dict[str, list[bool]]:
  """Returns, for each question of each family, whether the simulator gives the same answer."""

  def labelled(camera: Any) -> Any:
    def image(step: int) -> Any:
      (found := camera.image(step)).info["frame"] = camera.name, step
      return found

    return dataclasses.replace(camera, image=image)

  episode = dataclasses.replace(episode, cameras=list(map(labelled, episode.cameras)))
  asking = Asking(episode, spans_of(episode), random.Random(), per_answer, lambda: others)
  scene, found = Scene(state), collections.defaultdict(list)
  for tag, family in FAMILIES.items():
    asking.begin(f"0 {name} {tag}")
    for shown in _watched(asking, family):
      truth, choices = _TRUTHS[tag](scene, shown), shown.question.choices
      right = [x for x in choices if truth and x != NONE_OF_THESE and x.startswith(truth)]
      found[tag].append(choices[shown.question.right] in (right or [NONE_OF_THESE] * bool(truth)))
  return found
