import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rl4reason
from rl4reason.robo2vlm import lerobot
from rl4reason.robo2vlm.episode import Listed, Signals
from rl4reason.robo2vlm.questions import FAMILIES
from rl4reason.robo2vlm.run import _limited
from tests import scene, shared, tiny


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
  return scene.write(tmp_path_factory.mktemp("recorded"), 3)


@pytest.fixture
def ask(run, tmp_path):
  def ask(root, *flags, output="out"):
    flags = (*scene.FLAGS, "--per-answer=1", f"--calibration={root}/calibration.json", *flags)
    status, out, err = run(
      "robo2vlm", f"--episodes={root}", f"--output={tmp_path / output}", *flags
    )
    assert status == 0, err
    return json.loads(out)

  return ask


def rows_in(folder):
  return [row for x in sorted(folder.glob("*.parquet")) for row in pq.read_table(x).to_pylist()]


def test_every_family_is_written_in_both_forms(ask, recorded, tmp_path):
  results, out = ask(recorded), tmp_path / "out"
  assert set(results["by_family"]) == set(FAMILIES) and (out / "contact_sheet.png").exists()
  assert list(rows_in(out)[0]) == [
    "id",
    "question",
    "choices",
    "correct_answer",
    "image",
    "tag",
    "episode",
  ]
  train, test, twin = (
    rl4reason.load_examples(rl4reason.Dataset(path, split=split))
    for path, split in ((out, "train"), (out, "test"), (out / "tfds/robo2vlm", "test"))
  )
  assert [(x.question, x.answer, x.subject) for x in test] == [
    (x.question, x.answer, x.subject) for x in twin
  ]
  assert not {x.extra["episode"] for x in train} & {x.extra["episode"] for x in test}


@pytest.mark.slow
def test_train_takes_the_output_and_scores_each_family(ask, recorded, tmp_path):
  results, out = ask(recorded), str(tmp_path / "out")
  config = tiny.config(data__train=out, data__train__rewrite="answer_only", data__eval=out, steps=1)
  config.reward, config.evaluation.problems = rl4reason.CorrectAnswer("Answer:"), None
  config.method, config.model.scratch = "sft", type(config.model.scratch)(1, 16, 2, image_size=16)
  assert rl4reason.train(config, tmp_path / "run")["eval_problems"] == results["questions"]["test"]
  last = (tmp_path / "run/evaluations.jsonl").read_text().splitlines()[-1]
  assert set(json.loads(last)["by_subject"]) > {"vqa_next_action", "vqa_relative_depth"}


def test_a_corrupt_episode_is_reported_and_tried_again_alone(ask, recorded, tmp_path):
  root = shutil.copytree(recorded, tmp_path / "copy")
  film = next(root.glob("videos/*/episode_000001.mp4"))
  whole = film.read_bytes()
  film.write_bytes(whole[:100])
  assert list(ask(root)["errors"]) == ["1"]
  times = {x: x.stat().st_mtime_ns for x in (tmp_path / "out").glob("*.parquet")}
  film.write_bytes(whole)
  assert ask(root)["failed_episodes"] == 0
  assert sum(x.stat().st_mtime_ns != time for x, time in times.items()) == 1
  ask(root, "--workers=2", output="fresh")
  assert rows_in(tmp_path / "out") == rows_in(tmp_path / "fresh")


def test_v3_finds_an_episode_inside_shared_files(tmp_path):
  listed = lerobot.list_episodes(scene.write(tmp_path, 2, "v3.0"), Signals(None, 0, 1))
  front = next(x for x in listed[1].load().cameras if x.name == "front")
  frames = [scene.render("front", 1, step) for step in range(48)]
  for step in (30, 0, 12, 47):
    errors = [np.abs(np.asarray(front.image(step), int) - x).mean() for x, _ in frames]
    assert np.argmin(errors) == step
    np.testing.assert_allclose(front.depth(step), frames[step][1], atol=1e-3)


def test_lerobot_tasks_outcomes_and_the_ends_of_videos(tmp_path):
  def changed(path, change):
    rows = pq.read_table(path := tmp_path / path / "chunk-000/file-000.parquet").to_pylist()
    pq.write_table(pa.Table.from_pylist([row | change(row) for row in rows]), path)

  def episodes():
    return lerobot.list_episodes(tmp_path, Signals(None, 0, 1))

  scene.write(tmp_path, 2, "v3.0")
  start, end = (f"videos/observation.images.front/{x}_timestamp" for x in ("from", "to"))
  frames = [20, 47]  # Of 48 steps.
  changed(
    "meta/episodes",
    lambda x: {"tasks": "Lift it", end: x[start] + frames[x["episode_index"]] / scene.FPS},
  )
  with pytest.raises(rl4reason.UserError, match="ends after 20 of its 48 steps"):
    episodes()[0].load()
  episode = episodes()[1].load()
  assert (episode.instruction, len(episode.closure), episode.success) == ("Lift it", 47, None)

  changed(
    "data", lambda x: {"task_index": int(x["frame_index"] > 3), "success": x["frame_index"] == 47}
  )
  tasks = pa.table({"task_index": [0, 1], "__index_level_0__": ["Lift it", "Put it down"]})
  pq.write_table(tasks, tmp_path / "meta/tasks.parquet")
  episode = episodes()[1].load()
  assert (episode.instruction, len(episode.closure), episode.success) == ("Put it down", 43, True)
  front = next(x for x in episode.cameras if x.name == "front")
  np.testing.assert_allclose(front.depth(20), scene.render("front", 1, 24)[1], atol=1e-3)


def test_a_limit_takes_episodes_from_both_splits():
  listed = [Listed(str(n), n < 200, None) for n in range(1000)]
  assert [x.held_out for x in _limited(listed, 100)] == [True] * 20 + [False] * 80
  assert [x.held_out for x in _limited(listed, 1)] == [False]


def test_mistakes_are_named(run, ask, recorded, tmp_path):
  def error(episodes, *flags):
    status, _, err = run("robo2vlm", f"--episodes={episodes}", f"--output={tmp_path}/out", *flags)
    assert status == 1
    return err

  assert "--gripper-open" in error(recorded) and "no folder of one data set" in error(tmp_path)
  assert "must hold" in error(recorded, *scene.FLAGS, f"--calibration={recorded}/meta/info.json")
  ask(recorded, "--limit=1")
  assert "another config" in error(recorded, *scene.FLAGS)


def test_a_damaged_record_costs_only_its_episode(tmp_path):
  root = shutil.copytree(
    shared.path("robot/rlds"), tmp_path / "rlds", copy_function=shutil.copyfile
  )
  path = next(root.glob("*/*/*.tfrecord*"))
  data = bytearray(path.read_bytes())
  data[200_000] ^= 1
  path.write_bytes(data[:-10])
  results = rl4reason.run_robo2vlm(rl4reason.Robo2VlmConfig(root, workers=1), tmp_path / "out")
  assert sorted(results["errors"]) == ["train/0/1", "train/0/24"] and results["questions"]["test"]


@pytest.mark.slow
def test_droids_questions(tmp_path):
  rl4reason.run_robo2vlm(rl4reason.Robo2VlmConfig(shared.path("robot/droid")), tmp_path)
  rows = rows_in(tmp_path)
  assert len(rows) >= 200
  assert {x["tag"] for x in rows if x["episode"] == "val/199"} == {"vqa_temporal_sequence"}
