import numpy as np
import pytest

from rl4reason import UserError
from rl4reason.robo2vlm import droid, lerobot, rlds
from rl4reason.robo2vlm.episode import Calibration, Episode, Signals
from rl4reason.robo2vlm.phases import PHASES, is_clear, spans_of
from tests import shared

GRASP = [0, 0, 0.1, 0.3, 0.6, 0.95, 1, 1, 0.7, 0.4, 0.1, 0]


def ranges(closure, **signals):
  return [x[1:] for x in spans_of(Episode("", None, np.array(closure, float), (), **signals))]


def test_the_worked_examples():
  assert ranges(GRASP) == [(0, 2), (3, 4), (5, 7), (8, 9), (10, 11)]
  assert ranges([0, 0, 1, 1, 1, 0, 0]) == [(0, 1), (2, 2), (3, 4), (5, 5), (6, 6)]
  camera = Calibration(
    np.array([0.5, 0, 1, np.pi, 0, 0]), np.array([[500, 0, 320], [0, 500, 180], [0, 0, 1]])
  )
  assert camera.seen(np.array([0.613, 0.052, 0.2]))[:2].astype(int).tolist() == [390, 147]
  assert np.isnan(camera.seen(np.array([0.5, 0, 2]))).all()


def test_a_grip_that_eases_is_no_release():
  closing, eased = [0, 0, 0.3, 0.6, 1], [0.88, 0.84, 0.91, 0.85, 0.85]
  assert ranges([*closing, *eased, 0.6, 0.3, 0]) == [(0, 1), (2, 3), (4, 9), (10, 11), (12, 12)]
  assert ranges([*closing, *eased, 0.8, 0.72]) == [(0, 1), (2, 3), (4, 11)]
  assert ranges([*closing, 1, 0.5, 1, 1])[2:] == [(4, 5), (6, 6), (7, 8)]  # It did let go.


def test_a_step_on_the_edge_of_a_phase_is_not_clear():
  closure = np.array([0, 0, 0.1, 0.5, 0.85, 1, 1])
  assert is_clear(closure, "pre_grasp")[:3].tolist() == [True, True, False]
  assert is_clear(closure, "immobilization")[3:5].tolist() == [True, False]


def test_jitter_is_no_grasp():
  assert ranges(np.random.default_rng(0).uniform(0, 0.02, 50)) == [(0, 49)]


def test_closing_before_the_arm_has_moved_is_no_grasp():
  position = np.maximum(0, np.arange(24.0) - 12)[:, None] * [1, 0, 0]
  assert ranges(GRASP * 2, position=position) == [(0, 14), (15, 16), (17, 19), (20, 21), (22, 23)]


def test_contact_waits_for_the_force():
  force = np.random.default_rng(0).normal(9, 0.01, (24, 3))
  force[6:9] += 5  # The second closing is on nothing.
  assert ranges(GRASP * 2, force=force)[1:3] == [(3, 5), (6, 7)]
  assert ranges(GRASP * 2, force=force)[5:] == [(15, 21), (22, 23)]


def test_droids_ranges():
  listed = droid.list_episodes(shared.path("robot/droid"), Signals())
  spans = {x.name: spans_of(x.load()) for x in listed}
  assert [x.first for x in spans["train/1"]] == [0, 159, 164, 201, 205]
  assert [x.last for x in spans["train/3"]] == [85, 90, 196, 202, 238]
  contacts = [x[1:] for x in spans["train/2"] if x.phase == "contact"]
  assert contacts == [(73, 76), (103, 190), (273, 382)]
  assert spans["val/199"] == [("pre_grasp", 0, 96)]


def test_an_so101s_shut_rest_is_no_contact():
  listed = lerobot.list_episodes(shared.path("robot/lerobot_v3_so101"), Signals())
  assert len(listed) == 4
  for episode in (x.load() for x in listed):
    spans = spans_of(episode)
    held = 100 * (1 - episode.closure[spans[2].first : spans[2].last + 1])
    assert tuple(x.phase for x in spans) == PHASES and held.min() > 9 and held.max() < 14


@pytest.mark.parametrize("kind", ["so100", "so101_follower", "so_follower"])
def test_each_name_of_the_so_arms_has_a_known_gripper(kind):
  features = {"observation.state": {"names": ["wrist.pos", "gripper.pos"]}}
  known = lerobot._known({"robot_type": kind, "features": features})
  assert known == Signals("observation.state[1]", 100, 0)


def test_bridges_gripper_is_open_at_one():
  listed = rlds.list_episodes(shared.path("robot/rlds/bridge_dataset/1.0.0"), Signals())
  episodes = [x.load() for x in listed]
  assert len(episodes) == 25 and np.median([x.closure[0] for x in episodes]) < 0.05
  assert episodes[0].cameras[0].image(9).size == (64, 64)


@pytest.mark.parametrize(
  ("given", "message"),
  [
    (Signals(), "Which signal of robot is the gripper"),
    (Signals("state[6]"), "Which way does state"),
    (Signals("state[6]", 1, 1), "must differ"),
    (Signals("state[six]", 0, 1), "written like"),
    (Signals("grip", 0, 1), "has no grip. Its columns are state"),
  ],
)
def test_a_gripper_is_never_guessed(given, message):
  with pytest.raises(UserError, match=message):
    given.over(Signals(), "robot", ["state"])
