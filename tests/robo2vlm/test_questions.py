"""Answers are checked from the pixels of the questions, against the scene's own geometry."""

import collections
import dataclasses
import random

import numpy as np
import pytest
from PIL import Image, ImageColor

from rl4reason.robo2vlm.asking import NONE_OF_THESE, Asking
from rl4reason.robo2vlm.episode import Calibration, Camera, Episode
from rl4reason.robo2vlm.phases import spans_of
from rl4reason.robo2vlm.pictures import COLOURS
from rl4reason.robo2vlm.questions import FAMILIES
from tests import scene


@dataclasses.dataclass
class Watched(Asking):
  """Remembers which frames were looked at."""

  seen: list = dataclasses.field(default_factory=list)

  def view(self, camera, step):
    self.seen.append((camera.name, step))
    return super().view(camera, step)

  def grid(self, step):
    self.seen.append((None, step))
    return super().grid(step)


def questions(tag, episodes=range(4)):
  """Each question with its right choice, its episode, and the frames seen so far."""

  def camera(name, number):
    known = Calibration(np.array(scene.POSES[name]), np.array(scene.INTRINSICS))
    return Camera(
      name,
      lambda step: Image.fromarray(scene.render(name, number, step)[0]),
      lambda step: scene.render(name, number, step)[1],
      known,
    )

  count = 0
  for number in episodes:
    position = np.array([scene.balls(number, t)[scene.GRIPPER][0] for t in range(48)])
    cameras = [camera(name, number) for name in scene.POSES]
    episode = Episode("Lift the cube", True, scene.CLOSURE, cameras, position)
    asking = Watched(episode, spans_of(episode), random.Random(number), 3, lambda: ["a", "b"])
    for question in FAMILIES[tag](asking):
      if (answer := question.choices[question.right]) != NONE_OF_THESE:
        count += 1
        yield question, answer, number, asking.seen
  assert count >= 3


def place(image, colour):
  """The column and row of a colour's centre."""
  colour = ImageColor.getrgb(COLOURS[colour]) if colour in COLOURS else colour
  found = np.argwhere((np.abs(np.asarray(image, int) - colour) < 12).all(-1))
  return found.mean(0)[::-1] if len(found) else None


def test_the_nearest_or_farthest_dot():
  for question, answer, number, seen in questions("vqa_relative_depth"):
    depth = scene.render(seen[-1][0], number, seen[-1][1])[1]
    depths = {x: depth[tuple(place(question.image, x)[::-1].round().astype(int))] for x in COLOURS}
    assert answer == (min if "nearest" in question.text else max)(depths, key=depths.get)


def test_the_objects_side_in_mirrored_images_too():
  for question, answer, _, _ in questions("vqa_relative_direction"):
    cube, gripper = (place(question.image, x) for x in (scene.CUBE, scene.GRIPPER))
    if cube is not None and gripper is not None:
      assert answer.endswith("left" if cube[0] < gripper[0] else "right")


def test_a_way_is_blocked_only_by_the_post():
  for _, answer, number, seen in questions("vqa_object_reachable"):
    balls = scene.balls(number, seen[-1][1])
    way, (post, radius) = (
      np.linspace(balls[scene.GRIPPER][0], balls[scene.CUBE][0]),
      balls[scene.POST],
    )
    assert (answer == "Yes") == (np.linalg.norm(way - post, axis=1).min() < radius)


def test_the_matching_dot_is_on_the_gripper():
  for question, answer, number, seen in questions("vqa_multi_view_correspondence"):
    half = question.image.width // 2
    right = question.image.crop((half, 0, 2 * half, question.image.height))
    gripper = place(scene.render(seen[-1][0], number, seen[-1][1])[0], scene.GRIPPER)
    assert np.linalg.norm(place(right, answer) * scene.WIDTH / half - gripper) < 5


def test_the_arrow_points_where_the_gripper_goes():
  for question, answer, number, seen in questions("vqa_action_direction_selection"):
    camera, step = seen[-1]
    now, then = (place(scene.render(camera, number, t)[0], scene.GRIPPER) for t in (step, step + 1))
    turn = ((place(question.image, answer) - now) @ [1, 1j]) / ((then - now) @ [1, 1j])
    assert abs(np.angle(turn, deg=True)) < 25


def test_the_path_starts_at_the_gripper():
  for question, answer, number, seen in questions("vqa_trajectory_understanding", range(6)):
    gripper = place(scene.render(seen[-1][0], number, 0)[0], scene.GRIPPER)
    assert (
      answer == "Lift the cube" and np.linalg.norm(place(question.image, "Green") - gripper) < 5
    )


def test_tiles_are_named_by_their_times():
  for _, answer, _, seen in questions("vqa_temporal_sequence"):
    assert answer == ", ".join(map(str, 1 + np.argsort([step for _, step in seen[-4:]])))
  for _, answer, _, seen in questions("vqa_goal_configuration"):
    assert answer == f"Frame {1 + np.argmax([step for _, step in seen[-5:]])}"


@pytest.mark.parametrize(
  ("tag", "answer", "first", "last"),
  [
    ("vqa_robot_gripper_open", "No", 23, 34),
    ("is_stable_grasp", "Yes", 24, 33),
    ("vqa_action_understanding", "Holding the cube", 24, 33),
    ("vqa_next_action", "Releasing the cube", 24, 33),
    ("vqa_task_success_state", "Yes", 43, 47),
  ],
)
def test_an_answer_is_right_at_its_own_steps_alone(tag, answer, first, last):
  for _, found, _, seen in questions(tag):
    assert (found == answer) == (first <= seen[-1][1] <= last)


def test_no_place_and_no_text_among_the_choices_is_right_more_often():
  episode = Episode("", None, scene.CLOSURE, ())
  asking, rights = Asking(episode, (), random.Random(0), 3, list), collections.defaultdict(list)
  for _ in range(400):
    for answer, _, choices in asking.balanced(
      {"a": range(99), "b": range(2), "c": range(9), "d": []}
    ):
      question = asking.question("", None, answer, choices)
      for index, choice in enumerate(question.choices):
        rights[index].append(index == question.right)
        rights[choice].append(index == question.right)
  assert len(rights) == 7 and all(abs(np.mean(x) - 1 / 3) < 0.05 for x in rights.values())


def test_no_dot_is_matched_where_depth_shows_something_behind_the_gripper(monkeypatch):
  render = scene.render
  monkeypatch.setattr(scene, "render", lambda *x: (render(*x)[0], render(*x)[1] + 0.5))
  with pytest.raises(AssertionError, match="0 >= 3"):  # `questions` finds none.
    next(questions("vqa_multi_view_correspondence"))
