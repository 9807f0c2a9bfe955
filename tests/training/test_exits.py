"""Whatever ends a run or befalls its files, no finished work is lost and no damage passes."""

import json
import shutil
import sys
import time

import jax
import pytest

import rl4reason
from rl4reason import CorrectAnswer, Stage, UserError
from rl4reason.collecting import rollout
from tests import tiny


def config(**changes):
  return tiny.config(**{"steps": 2, "checkpoint_every": 100, "data__eval": None} | changes)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
  workdir = tmp_path_factory.mktemp("original")
  rl4reason.train(config(checkpoint_every=1), workdir)
  return workdir


@pytest.fixture
def finished(original, tmp_path):
  return shutil.copytree(original, tmp_path / "run")


def test_a_workdirs_path_may_hold_glob_characters(original, tmp_path):
  for steps in (1, 2):
    rl4reason.train(config(steps=steps), tmp_path / "runs[v2]/a")
  assert tiny.metrics(tmp_path / "runs[v2]/a") == tiny.metrics(original)


@pytest.mark.parametrize(
  ("error", "raised", "message"),
  [
    (MemoryError(), UserError, "ran out of memory"),
    (jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: 9 GB"), UserError, "out of memory.*max_rows"),
    (SystemExit(0), UserError, "sys.exit"),
    (ZeroDivisionError("a bug"), ZeroDivisionError, "a bug"),
  ],
)
def test_any_failure_saves_the_last_whole_step(original, tmp_path, error, raised, message):
  def failing(*args):
    if tiny.metrics(tmp_path):
      raise error
    return requests_for(*args)

  requests_for = rollout.requests_for
  with pytest.MonkeyPatch.context() as patch, pytest.raises(raised, match=message):
    patch.setattr(rollout, "requests_for", failing)
    rl4reason.train(config(), tmp_path)
  assert (tmp_path / "checkpoints/1/host.json").exists()
  rl4reason.train(config(), tmp_path)
  assert tiny.metrics(tmp_path) == tiny.metrics(original)


def test_a_reward_that_exits_is_a_failure(tmp_path):
  def reward(example, response):
    return sys.exit(0) if tiny.metrics(tmp_path) else 0.0

  with pytest.raises(UserError, match="The reward raised SystemExit"):
    rl4reason.train(config(reward=reward), tmp_path)
  assert (tmp_path / "checkpoints/1/host.json").exists()


def test_a_reward_that_hangs_is_shown(tmp_path, monkeypatch, caplog):
  def reward(example, response):
    deadline = time.monotonic() + 60
    while "reward has been running" not in caplog.text and time.monotonic() < deadline:
      time.sleep(0.01)
    return 0.0

  monkeypatch.setattr("rl4reason.runtime.user_code.PATIENCE_SECONDS", 0.01)
  rl4reason.train(config(steps=1, reward=reward), tmp_path)
  assert "on the example echo:train" in caplog.text and "test_exits.py, line" in caplog.text


def test_without_checkpoints_the_logs_are_kept(finished):
  results, metrics = json.loads((finished / "results.json").read_text()), tiny.metrics(finished)
  shutil.rmtree(finished / "checkpoints")
  assert rl4reason.train(config(), finished) == results
  with pytest.raises(UserError, match="no checkpoint to go on from"):
    rl4reason.train(config(steps=3), finished)
  assert tiny.metrics(finished) == metrics


def test_a_stages_last_checkpoint_and_a_users_exports_are_kept(tmp_path):
  stages = [Stage("first", steps=1), Stage("second")]
  rl4reason.train(config(stages=stages, steps=1), tmp_path)
  exports = [tmp_path / "checkpoints" / name for name in ("100", "2/hf")]
  for folder in exports:
    rl4reason.export(tmp_path, folder)
  rl4reason.train(config(stages=stages, steps=4, checkpoint_every=1), tmp_path)
  assert sorted(x.parent.name for x in tmp_path.glob("checkpoints/*/host.json")) == ["1", "4", "5"]
  assert all((folder / "model.safetensors").exists() for folder in exports)
  by_name, by_step = (rl4reason.load_model(tmp_path, checkpoint=x).variables for x in ("first", 1))
  tiny.assert_trees_close(by_name, by_step, 0)


@pytest.mark.parametrize("which", [3, 999, "bset", True])
def test_no_checkpoint_stands_in_for_another(original, which):
  with pytest.raises(UserError, match="Choose from: latest, best, 1, 2"):
    rl4reason.load_model(original, checkpoint=which)


def test_the_untrained_model_may_be_the_best(tmp_path):
  held_out = rl4reason.Example("held out", "3")

  def reward(example, response):
    if example is held_out:
      return float(not tiny.metrics(tmp_path))
    return CorrectAnswer("last-number")(example, response)

  results = rl4reason.train(config(reward=reward, data__eval=[held_out]), tmp_path)
  assert (results["best_step"], results["accuracy_best"], results["accuracy_after"]) == (0, 1, 0)
  best, first = (rl4reason.load_model(tmp_path, checkpoint=x).variables for x in ("best", 0))
  tiny.assert_trees_close(best, first, 0)


def test_overwritten_weights_are_refused_and_trained_again(original, finished, tmp_path):
  files = [x for x in finished.glob("checkpoints/2/arrays/weights/**/*") if x.is_file()]
  with max(files, key=lambda x: x.stat().st_size).open("r+b") as file:
    file.seek(5000)
    file.write(bytes(64))
  with pytest.raises(UserError, match="does not match its checksum"):
    rl4reason.export(finished, tmp_path / "export")
  rl4reason.train(config(), finished)
  tiny.assert_trees_close(*(rl4reason.load_model(x).variables for x in (finished, original)), 0)


@pytest.mark.parametrize(
  ("file", "old", "new"),
  [
    ("checkpoints/2/host.json", '"best_step"', '"bset_step"'),
    ("checkpoints/2/host.json", '"stage_step": 2', '"stage_step": 1'),
    ("config.json", '"lora_rank"', '"lora_rnak"'),
    ("base_model/config.json", "10000.0", "20000.0"),
  ],
)
def test_a_changed_json_file_is_named(finished, file, old, new):
  (finished / file).write_text((finished / file).read_text().replace(old, new))
  with pytest.raises(UserError, match=f"damaged.*{file.split('/')[-1]}|{file} is damaged"):
    rl4reason.load_model(finished)
