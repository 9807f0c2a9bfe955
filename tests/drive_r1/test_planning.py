import dataclasses
import json
import random

import numpy as np
import pytest

import rl4reason
from rl4reason import DrivingReward, Example, Response, Roads, UserError
from rl4reason.drive_r1 import metrics, wording
from rl4reason.drive_r1.actions import meta_action, stated_action
from rl4reason.drive_r1.frames import Frame, agents_of, frame_of
from tests import tiny

TRUTH = np.array(
  [[-0.02, -0.07, -0.16, -0.29, -0.5, -0.71], [4.63, 9.06, 13.23, 17.23, 20.97, 24.55]]
).T
POINTS = "[(0.08,4.74),(0.16,9.48),(0.24,14.22),(0.32,18.96),(0.40,23.70),(0.48,28.44)]"
PATH = f"<trajectory>{POINTS}</trajectory>"


def frame(box=(0, 31.5, 1.9, 4.5, np.pi / 2), kind="vehicle"):
  return Frame("a", np.array([[-0.08, -4.74]]), TRUTH, lambda step: agents_of([box], [kind]))


def terms(text, **settings):
  return DrivingReward(**settings)(Example("", "", extra={"frame": frame()}), Response(text))


def test_the_worked_example_under_both_protocols():
  uniad, st_p3 = (metrics.scores([frame()], [wording.plan_in(PATH)], x) for x in ("uniad", "st_p3"))
  assert uniad["l2_by_second"] == pytest.approx([0.4789, 1.8344, 4.0679], abs=1e-4)
  assert st_p3["l2_by_second"] == pytest.approx([0.3138, 0.8824, 1.7454], abs=1e-4)
  assert uniad["collision_percent_by_second"] == [0, 0, 100]
  assert st_p3["collision_percent_by_second"] == pytest.approx([0, 0, 16.67], abs=0.01)


def test_which_collisions_count():
  def hits(*args):
    plan = wording.plan_in(PATH)
    return [metrics.collisions(frame(*args), plan, x)[5] for x in ("uniad", "st_p3")]

  assert hits((0, 30, 0.6, 0.6, 0), "pedestrian") == [False, True]
  assert hits((0, 30, 0.6, 0.6, 0), "other") == [False, False]
  assert hits((0, 27, 1.9, 4.5, np.pi / 2)) == [False, False]  # The true path hits it too.
  assert hits((2.5, 30, 1.9, 4.5, 0)) == [True, True]
  assert hits((2.5, 30, 1.9, 4.5, np.pi / 2)) == [False, False]


def test_the_worked_reward():
  found = terms(f"<think>Meta action: forward, constant</think>{PATH}")
  assert found["trajectory"] == pytest.approx(0.2973, abs=1e-4)
  assert sum(found.values()) == pytest.approx(1.7973, abs=1e-4)
  assert terms(f"<think>{'a b c ' * 4}</think>{PATH}", repetition=2)["repetition"] == -1.4


@pytest.mark.parametrize(
  "text",
  [
    PATH,
    f"<think></think>{PATH} and more",
    f"<think></think>{PATH}{PATH}",
    f"</think><think>{PATH}",
    "<think></think>" + PATH.replace(",(0.48,28.44)", ""),
    "<think></think>" + PATH.replace("28.44", "nan"),
    "<think></think>" + PATH.replace("28.44", "9" * 400),
  ],
)
def test_a_bad_form_gets_no_format_reward(text):
  assert terms(text)["format"] == 0


def test_any_text_gets_a_finite_reward():
  rng, parts = random.Random(0), ["<think>", "</think>", "Meta action:", "9999", *PATH.split(",")]
  for _ in range(300):
    assert np.isfinite(sum(terms(",".join(rng.choices(parts, k=12))).values()))


@pytest.mark.parametrize(
  ("before", "last", "x", "expected"),
  [
    (0.2, 0.3, 0, "stop"),
    (3, 0.3, 0, "forward, deceleration to zero"),
    (3, 3.2, -3, "change lane left, constant"),
    (5, 2, 5, "turn right, quick deceleration"),
    (3, 2, -5, "turn left, deceleration"),
    (1, 3, 0, "forward, quick acceleration"),
    (2, 3, 2, "change lane right, acceleration"),
  ],
)
def test_meta_actions(before, last, x, expected):
  action = meta_action(np.array([[0, -before]]), np.array([(x, last * i) for i in range(1, 7)]))
  assert str(action) == f"Meta action: {expected}" and stated_action(f"So. {action}.") == action


def test_listing_every_action_earns_nothing():
  listed = "Meta action: forward, turn left, deceleration, constant"
  assert terms(f"<think>{listed}</think>{PATH}")["meta_action"] == 0


def test_a_roads_trace_is_right_and_its_text_tells_nothing():
  examples, reward = Roads("train", 200)(), DrivingReward()
  for example in examples:
    found = reward(example, Response(example.solution))
    assert found == pytest.approx({"trajectory": 1, "meta_action": 1, "format": 1, "repetition": 0})
  assert len({x.question for x in examples}) == 6  # One for each speed.
  assert not {x.fingerprint() for x in examples} & {x.fingerprint() for x in Roads("test", 200)()}


def test_history_predicts_every_road_but_the_exceptions():
  examples = Roads("dev", 400, exceptions=0.1)()
  frames = list(map(frame_of, examples))
  unusual = [not np.array_equal(x.future, x.constant_velocity()) for x in frames]
  assert 25 < sum(unusual) < 55 and [x.extra["thought"] == "long" for x in examples] == unusual

  def extrapolate(asked):
    plans = (wording.written(frame_of(x).constant_velocity()) for x in asked)
    return [Response(f"<trajectory>{plan}</trajectory>") for plan in plans]

  figures = DrivingReward().report(examples, extrapolate(examples), extrapolate)[0]["all_inputs"]
  assert figures["st_p3_l2_ordinary"] == 0
  assert figures["st_p3_l2_exceptions"] * np.mean(unusual) == pytest.approx(figures["st_p3"]["l2"])


def test_hard_frames_get_the_long_thought(tmp_path):
  examples = Roads("train", 60)()
  long = [x.solution.count("Traffic graph:") == 1 for x in examples]
  free = ["free road." in x.solution or "green" in x.solution for x in examples]
  assert sum(long) == 30 and not any(np.logical_and(long, free))
  rows = [{"token": frame_of(x).token, "l2": float(y)} for x, y in zip(examples, free, strict=True)]
  (plans := tmp_path / "plans.jsonl").write_text("\n".join(map(json.dumps, rows)))
  assert [x.extra["thought"] == "long" for x in Roads("train", 60, difficulty=plans)()] == free
  with pytest.raises(UserError, match="has no l2 for the frame"):
    Roads("test", 60, difficulty=plans)()


@pytest.mark.parametrize("sees", [True, False])
def test_the_shortcut_test_tells_a_planner_that_looks_from_one_that_does_not(sees):
  examples = Roads("test", 24)()
  by_image = {x.images[0].key: x.solution for x in examples}

  def respond(asked):
    steady = (
      f"<trajectory>{wording.written(frame_of(x).constant_velocity())}</trajectory>" for x in asked
    )
    return [
      Response(x) for x in ([by_image.get(x.images[0].key, "") for x in asked] if sees else steady)
    ]

  figures, files = DrivingReward().report(examples, respond(examples), respond)
  l2 = {name: x["st_p3"]["l2"] for name, x in figures.items()}
  assert files["plans.png"].startswith(b"\x89PNG") and json.dumps(figures, allow_nan=False)
  if sees:
    assert l2["all_inputs"] == 0 and figures["swapped_images"]["st_p3_l2_change"]["interval"][0] > 1
    assert (figures["blank_images"]["unparseable"], figures["all_inputs"]["agreement"]) == (1, 1)
  else:
    assert set(l2.values()) == {l2["constant_velocity"]} and figures["all_inputs"]["agreement"] == 0


@pytest.mark.slow
def test_the_recipe_runs_and_reports(tmp_path):
  config = rl4reason.load_config("drive_r1_tiny")
  config.steps, config.prompts_per_step, config.model.scratch.layers = 1, 2, 1
  config.data.eval = dataclasses.replace(config.data.eval, count=2)
  config.sampling.max_new_tokens, config.stages = 4, config.stages[:1]
  results = rl4reason.train(config, tmp_path)
  assert results["report"]["all_inputs"]["unparseable"] == 1 and results["accuracy_after"] == 0
  assert (tmp_path / "plans.png").exists() and tiny.metrics(tmp_path)[0]["grad_norm"] > 0


def test_a_rewards_report_joins_the_evaluation(tmp_path):
  class Reporting:
    def __call__(self, example, response):
      return 0.0

    def report(self, examples, responses, respond):
      same = [x.text for x in respond(examples)] == [x.text for x in responses]
      return {"same": same}, {"note.txt": b"kept"}

  assert rl4reason.train(tiny.config(steps=0, reward=Reporting()), tmp_path)["report"] == {
    "same": True
  }
  assert (tmp_path / "note.txt").read_text() == "kept"
