import errno
import importlib.util
import json
import os
import shutil
import sys
from unittest import mock

import pytest
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import RecordWriter

import rl4reason
from rl4reason.data.formats import tfds
from rl4reason.runtime.settings import digest
from rl4reason.workdirs.metric_writer import BoardConfig, MetricWriter
from rl4reason.workdirs.workdir import Workdir
from tests import tiny


def test_tensorboard_shows_each_step_at_once_and_only_once_after_a_resume(tmp_path):
  def shown():
    (path,) = (tmp_path / "tensorboard").iterdir()
    records = (tfds.read_record(path, x) for x in tfds.record_offsets(path))
    events = map(Event.FromString, records)
    return [(event.step, x.tag, x.simple_value) for event in events for x in event.summary.value]

  log = MetricWriter(Workdir(tmp_path), 0, [], BoardConfig())
  log.step({"step": 1, "reward": 0.5, "stage": "a", "loss": float("nan")})
  log.step({"step": 2, "reward": 0.25})
  assert shown() == [(1, "reward", 0.5), (2, "reward", 0.25)]
  log.close()
  log = MetricWriter(Workdir(tmp_path), 1, [], BoardConfig())
  log.step({"step": 2, "reward": 0.75})
  log.close()
  assert shown() == [(1, "reward", 0.5), (2, "reward", 0.75)]


def test_tensorboard_shows_completions_as_text_also_after_a_resume(tmp_path):
  for steps in (2, 4):
    config = tiny.config(steps=steps, logging__samples_every=2, data__eval=None)
    config.data.train = [rl4reason.Example("![a](b) <i>\n\n*7*", "7")]
    rl4reason.train(config, tmp_path)
  (path,) = (tmp_path / "tensorboard").iterdir()
  events = (Event.FromString(tfds.read_record(path, x)) for x in tfds.record_offsets(path))
  tables = {y.step: x.tensor for y in events for x in y.summary.value if x.tag == "completions"}
  assert list(tables) == [1, 2, 4] and [x.size for x in tables[4].tensor_shape.dim] == [9, 5]
  assert tables[1].string_val[8] == b"<pre>![a](b) &lt;i&gt;\n\n*7*</pre>"


def test_a_full_disk_under_tensorboard_is_an_error_that_names_the_folder(tmp_path, monkeypatch):
  def full(writer):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

  log = MetricWriter(Workdir(tmp_path), 0, [], BoardConfig())
  monkeypatch.setattr(RecordWriter, "flush", full)
  with pytest.raises(OSError, match=r"No space left.*/tensorboard"):
    log.step({"step": 1, "reward": 0.5})


def test_wandb_gets_the_metrics_offline(tmp_path, monkeypatch):
  wandb = pytest.importorskip("wandb")
  monkeypatch.setenv("WANDB_MODE", "offline")
  for name in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
    monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
  (workdir := Workdir(tmp_path)).write_config({"seed": 7})
  log = MetricWriter(workdir, 0, [], BoardConfig(tensorboard=False, wandb="tests"))
  log.step({"step": 1, "reward": 0.40625})
  row = {"step": 1, "question": "2+2?", "answer": "4", "response": "Five", "finish": "stop"}
  log.completions([row | {"reward": 0.25}])
  log.evaluations([{"step": 1, "accuracy": 0.28125, "samples": []}])
  log.close()
  wandb.teardown()
  (path,) = tmp_path.glob("wandb/offline-*/*.wandb")
  assert all(x.encode() in path.read_bytes() for x in ("0.40625", "eval/accuracy", "0.28125"))
  (table,) = tmp_path.glob("wandb/offline-*/files/media/table/completions*")
  assert json.loads(table.read_text())["data"] == [[0.25, "Five", "stop", "2+2?", "4"]]
  assert json.loads(workdir.metrics.read_text())["reward"] == 0.40625


def test_a_missing_wandb_is_named_before_the_run(tmp_path, monkeypatch):
  find = importlib.util.find_spec
  monkeypatch.setattr(importlib.util, "find_spec", lambda x, *y: x != "wandb" and find(x, *y))
  with pytest.raises(rl4reason.UserError, match=r"rl4reason\[wandb\]"):
    rl4reason.train(tiny.config(logging__wandb="mine"), tmp_path / "run")
  assert not (tmp_path / "run").exists()


def test_a_resumed_run_keeps_its_wandb_id_and_a_new_one_in_its_place_does_not(
  tmp_path, monkeypatch
):
  wandb, workdir = mock.Mock(), Workdir(tmp_path / "run")
  monkeypatch.setitem(sys.modules, "wandb", wandb)
  monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")

  def run_id(step):
    log = MetricWriter(workdir, step, [], BoardConfig(tensorboard=False, wandb="tests"))
    log.step({"step": step + 1})
    log.close()
    return wandb.init.call_args.kwargs["id"]

  ids = []
  for _ in range(2):
    shutil.rmtree(workdir.path, ignore_errors=True)
    (workdir.path / "wandb").mkdir(parents=True)
    workdir.write_config({})
    ids += [run_id(0), run_id(1)]
  assert ids[0] == ids[1] != ids[2] == ids[3]
  workdir.wandb_run.unlink()  # As in a version 1 workdir.
  assert run_id(2) == digest(str(workdir.path))
