import dataclasses
import itertools
import re
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image, ImageColor

import rl4reason
from rl4reason import Drawing, DrawingReward, Example, Mazes, Response, Scenes, Turn
from rl4reason.data.images import pictures_in
from rl4reason.evaluation.during_training import ShownRollout, write_rollouts
from rl4reason.learner.objectives import advantages
from rl4reason.rewards.scoring import score_group
from rl4reason.vilasr.environment import ANSWER_NOW, GO_ON
from rl4reason.vilasr.reward import relative_accuracy
from rl4reason.vilasr.turns import (
  Operation,
  answer_turn,
  drawing_turn,
  is_reflective,
  operations_in,
)

ROOM = Example("How far?", "5", images=[Image.new("RGB", (112, 112), x) for x in ("white", "gray")])


def box(index, label, x=10):
  return Operation(index, label, (x + 30, 40, x, 10), is_box=True)


def fenced(text):
  return f"<think></think> Action: Path Tracer\n```json\n{text}\n```"


def response(*turns, finish="stop_token"):
  return Response("\n".join(turns), finish=finish, turns=tuple(map(Turn, turns)))


def started(**settings):
  (drawing := Drawing(**settings)).reset(ROOM)
  return drawing


def test_a_finished_maze_is_its_traces_last_turn():
  mazes = Mazes("dev", 4, 3, compact=True, slips=0)
  for whole, last in zip(mazes(), dataclasses.replace(mazes, finished=True)(), strict=True):
    pad = Drawing(max_pixels=None, stroke=mazes.stroke)
    pad.reset(whole)
    *_, (picture, *texts) = (pad.step(turn.text) for turn in whole.earlier_turns)
    assert (last.question, last.solution) == ("".join(texts), whole.solution)
    assert last.images[0].load() == picture.load() and not last.earlier_turns


def test_mean_relative_accuracy():
  pairs = [("4.4", 5), ("12.3", 10), (9, 5), (7, 5), (0, 0), ("0.1", 0), (-5, -5)]
  found = [relative_accuracy(Fraction(a), Fraction(b)) for a, b in pairs]
  assert found == [0.8, 0.6, 0, 0.2, 1, 0, 1]
  assert relative_accuracy(Fraction(7), Fraction(5), inclusive=True) == 0.3


def test_the_answer_gates_the_format():
  turns = [
    answer_turn("", "5"),
    answer_turn("", "4.4 m"),
    "<answer>4.4</answer>",
    answer_turn("", "9"),
  ]
  halved = score_group(DrawingReward(), ROOM, list(map(response, turns))).total / 2
  np.testing.assert_allclose(halved, [1, 0.9, 0.4, 0])
  expected = [0.9148, 0.6996, -0.3767, -1.2377]
  np.testing.assert_allclose(advantages(halved, "standardised"), expected, atol=1e-4)
  unanswered = [response("5"), response(turns[0], finish="length")]
  assert not score_group(DrawingReward(), ROOM, unanswered).total.any()


@pytest.mark.parametrize(
  ("gold", "kind", "answer", "scores"),
  [
    ("B", "multiple choice", "b) out", (0, 1)),
    ("1200", "regression", "1,200", (1, 1)),
    ("5", "regression", "about 5", (1, 0)),
    ("5", "numerical", "4.9", (1, 0)),
  ],
)
def test_training_and_evaluation_have_their_own_rules(gold, kind, answer, scores):
  inputs = Example("?", gold, extra={"problem_type": kind}), response(answer_turn("", answer))
  assert tuple(DrawingReward(x)(*inputs)["correct"] for x in ("training", "evaluation")) == scores


@pytest.mark.parametrize(
  ("gold", "written", "score"),
  [
    ("B", "It is above: (B)", 1),
    ("B", "B or A", 0),
    ("5", "5.", 1),
    ("5", "4.4", 0.8),
    ("5", "", 0),
  ],
)
def test_the_last_word_can_be_the_answer(gold, written, score):
  reward, example = DrawingReward(last_word=True), Example("?", gold)
  assert reward(example, response(written)) == {"correct": score}
  assert reward(example, response(written, finish="length")) == {"correct": 0}
  reward.reflective_only = True
  assert reward(example, response(written)) == {"correct": 0}


def test_each_target_gives_a_new_image_and_a_repeat_ends_the_rollout():
  drawing = started()
  turns = [drawing_turn("", box(2, "sofa"), box(1, "tv")), drawing_turn("", box(3, "sofa", 70))]
  reply = drawing.step(turns[0])
  assert [x for x in reply if isinstance(x, str)] == [
    "Image 3: 112 x 112.\n",
    "Image 4: 112 x 112.\n",
    GO_ON,
  ]
  third, fourth = (x.load() for x in pictures_in(reply))
  assert (third.getpixel((100, 100)), fourth.getpixel((100, 100))) == ((128,) * 3, (255,) * 3)
  fifth = drawing.step(turns[1])[0].load()
  assert (
    fifth.getpixel((11, 39)) == fifth.getpixel((71, 39)) == (255, 0, 0) != third.getpixel((71, 39))
  )
  assert len(drawing._canvases[4].marks) == 1
  assert is_reflective(turns) and not is_reflective(turns[:1] * 2)
  assert (drawing.step(turns[1]), drawing.ending) == (None, "repeated")
  assert np.ptp(ROOM.images[1].load()) == 0


@pytest.mark.parametrize(
  ("turn", "ending"),
  [
    ("Hm.", "no_action"),
    (fenced("[]"), "no_action"),
    (fenced("[{'index': 1, 'bbox_2d': (1, 2, 3, 4), 'label': '\\ud800\\n'}]"), None),
    (fenced('{"index": 1}'), "malformed"),
    (fenced('[{"index": 1, "bbox_2d": [1, 2, 3, 4]}]'), "malformed"),
    (fenced('[{"index": 1, "bbox_2d": [1, 2, 3], "label": ""}]'), "malformed"),
    (fenced('[{"index": true, "bbox_2d": [1, 2, 3, 4], "label": ""}]'), "malformed"),
    (fenced('[{"index": 1, "bbox_2d": [1, 2, 3, NaN], "label": ""}]'), "out_of_range"),
    (fenced("[__import__('os').getcwd()]"), "malformed"),
    (fenced("[" * 9000), "malformed"),
    (fenced("[" + "9" * 9000 + "]"), "malformed"),
    (drawing_turn("", box(1, "a"))[:-3], "malformed"),
    (drawing_turn("", box(0, "a")), "out_of_range"),
    (drawing_turn("", box(3, "a")), "out_of_range"),
    (drawing_turn("", box(1, "a", 10**400)), "out_of_range"),
    (answer_turn("", "5"), "answered"),
  ],
  ids=lambda x: str(x)[-30:],
)
def test_a_faulty_turn_ends_the_rollout_and_raises_nothing(turn, ending):
  reply = (drawing := started()).step(turn)
  assert drawing.ending == ending
  assert reply is None if ending else reply[0].load().size == (112, 112)


@pytest.mark.parametrize(
  ("limit", "ending"), [({"max_turns": 3}, "turn_limit"), ({"max_images": 4}, "image_limit")]
)
def test_endless_drawing_is_warned_and_then_ended(limit, ending):
  drawing = started(**limit)
  replies = [drawing.step(drawing_turn("", box(1, "a", x))) for x in range(3)]
  assert [x and x[-1] for x in replies] == [GO_ON, ANSWER_NOW, None] and drawing.ending == ending


def test_the_published_geometry():
  centres = [Mazes(size=5).centre(cell) for cell in ((0, 0), (4, 4))]
  np.testing.assert_allclose(centres, [(124.8, 120.6), (507.2, 501.4)])


def test_a_mazes_picture_agrees_with_its_walk():
  for example in (mazes := Mazes(count=8))():
    pixels, walk = np.asarray(example.images[0].load()), example.extra["walk"]
    points = np.array(list(map(mazes.centre, walk)), int)[:, ::-1]
    assert pixels[tuple(points[0])].tolist() == [0, 128, 0]
    for start, end in itertools.pairwise(points):
      assert pixels[tuple(np.linspace(start, end, 200, dtype=int).T)].any(-1).all()  # No wall.
    y, x = points[-1]
    assert (pixels[y - 20 : y + 20, x - 20 : x + 20] == (255, 0, 0)).all(-1).any()


def test_no_layout_and_walk_is_in_two_splits():
  train, test = (Mazes(split, 3, 300, compact=True)() for split in ("train", "test"))
  seen, held_out = ({(x.extra["layout"], *x.extra["walk"]) for x in part} for part in (train, test))
  assert len(held_out) > 100 and not seen & held_out
  assert all(50 < [x.answer for x in test].count(letter) < 100 for letter in "ABCD")
  undrawn = Mazes("test", 3, 300, compact=True, drawn=False)()
  assert [(x.question, x.images) for x in undrawn] == [(x.question, x.images) for x in test]


def test_the_maze_recipe_tests_on_layouts_that_no_stage_trains_on():
  config = rl4reason.load_config("vilasr_mazes")
  sources = config.data.train, config.stages[0].changes["data.train"], config.data.eval
  *seen, held_out = (
    {x.extra["layout"] for x in dataclasses.replace(source, count=400)()} for source in sources
  )
  assert len(held_out) > 5 and all(len(x) > 50 and not x & held_out for x in seen)


def test_a_trace_in_words_can_hold_the_coordinates_that_drawing_writes():
  drawn = Mazes("dev", 3, 20, compact=True, slips=0)
  in_words = dataclasses.replace(drawn, drawn=False, coordinates=True)
  for with_lines, without in zip(drawn(), in_words(), strict=True):
    lines = [x for turn in with_lines.earlier_turns for x in operations_in(turn.text)]
    written = [int(x) for x in re.findall(r"\d+", without.solution)]
    assert written == [x for line in lines for x in line.points] and not without.earlier_turns


@pytest.mark.parametrize("task", [Mazes(count=12), Scenes(count=12), Scenes(frames=4, count=12)])
@pytest.mark.parametrize("slips", [0, 1])
def test_a_teachers_trace_runs_and_earns_the_whole_reward(task, slips):
  for example in dataclasses.replace(task, slips=slips)():
    (drawing := Drawing(20, max_pixels=None)).reset(example)
    turns = [turn.text for turn in example.earlier_turns]
    assert all(map(drawing.step, turns))
    whole = response(*turns, example.solution)
    assert DrawingReward()(example, whole) == {"correct": 1, "format": 1}
    assert DrawingReward(reflective_only=True)(example, whole) == {"correct": slips}


def test_a_scenes_boxes_lie_on_the_things_that_they_name():
  for example in Scenes(frames=3, count=9, slips=0)():
    for turn in example.earlier_turns:
      (mark,), frame = operations_in(turn.text), int(turn.text.partition(".")[0].split()[-1])
      centre = np.reshape(mark.points, (2, 2)).mean(0).astype(int).tolist()
      colour = Image.new("RGB", (1, 1), mark.label.split()[0]).getpixel((0, 0))
      assert example.images[frame - 1].load().getpixel(centre) == colour


def test_questions_share_a_scene_and_a_brief_trace_reads_its_picture():
  examples = Scenes(count=30, kind="direction", questions_per_scene=3, brief=True)()
  assert len({x.images[0].key for x in examples}) == 10
  assert len({x.question for x in examples}) == 30
  for example in examples:
    found = re.findall(r"The (\w+) \w+ is at (\d),(\d)", example.solution)
    places = np.array([place for _, *place in found], int)
    for (colour, *_), (right, bottom) in zip(found, (places * 56).tolist(), strict=True):
      cell = example.images[0].load().crop((right - 56, bottom - 56, right, bottom))
      assert {x for _, x in cell.getcolors()} == set(map(ImageColor.getrgb, [colour, "whitesmoke"]))
    across, down = places[0] - places[1]
    holds = {"to the left": -across, "to the right": across, "above": -down, "below": down}
    assert holds[example.options[example.answer]] == max(holds.values())
    assert DrawingReward(last_word=True)(example, response(example.solution)) == {"correct": 1}


def test_the_viewer_shows_drawings_and_keeps_text_as_text(tmp_path):
  turns = Turn("<script>", started().step(drawing_turn("", box(1, "a")))), Turn("done")
  write_rollouts(
    tmp_path / "a.html", "", [ShownRollout(ROOM.message(), Response("", turns=turns), "<b>", 1)]
  )
  page = (tmp_path / "a.html").read_text()
  assert page.count("<img") == 3 and "<script>" not in page and "<b>" not in page
