"""Workdirs at gs:// paths, through the real clients."""

import json
import time

import pytest

import rl4reason
from rl4reason import UserError
from rl4reason.runtime.files import as_path
from rl4reason.workdirs import workdir
from rl4reason.workdirs.jsonl import Log, read_rows
from rl4reason.workdirs.workdir import Workdir
from tests import tiny

pytestmark = pytest.mark.usefixtures("bucket")


@pytest.fixture
def short_leases(monkeypatch):
  monkeypatch.setattr(workdir, "LIFE_SECONDS", 1.5)


@pytest.mark.slow
def test_a_run_resumes_exports_and_is_evaluated_there(bucket, tmp_path):
  expected = rl4reason.train(tiny.config(), tmp_path / "local")
  rl4reason.train(tiny.config(steps=2), "gs://bucket/run")
  resumed = rl4reason.train(tiny.config(logging__pictures=True), "gs://bucket/run")
  assert resumed["samples_after"] == expected["samples_after"]
  assert tiny.metrics(as_path("gs://bucket/run")) == tiny.metrics(tmp_path / "local")
  assert bucket["run/metrics.jsonl"][0].count(b"\n") == 4
  assert bucket["run/reward.png"][0].startswith(b"\x89PNG")
  assert sum(name.startswith("run/tensorboard/") for name in bucket) == 1
  assert not any(".segments" in name for name in bucket)

  for name, source in {"a": "gs://bucket/run", "b": tmp_path / "local"}.items():
    rl4reason.export(source, tmp_path / name)
  assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in "ab"}) == 1

  data = tmp_path / "data.jsonl"
  data.write_text('{"question": "12", "answer": "2"}\n{"question": "7", "answer": "7"}')
  config = rl4reason.EvalConfig("gs://bucket/run", [data], k=2)
  config.reward, config.sampling.max_new_tokens = rl4reason.CorrectAnswer("last-number"), 4
  results = rl4reason.evaluate(config, "gs://bucket/eval")
  assert results == json.loads(bucket["eval/results.json"][0])
  assert bucket["eval/responses.jsonl"][0].count(b"\n") == 2
  config.k = 3
  assert rl4reason.evaluate(config, "gs://bucket/eval")["n"] == 3

  rl4reason.train(tiny.config(), "gs://bucket/fork", fork="gs://bucket/run:2")
  for read in (rl4reason.read_rollouts, rl4reason.read_attempts):
    assert list(read("gs://bucket/fork")) == list(read(tmp_path / "local"))
  table = rl4reason.report(["gs://bucket/run", "gs://bucket/eval"], "gs://bucket/report.html")
  assert {row["method"] for row in table} == {"run"} and b"Step 4" in bucket["report.html"][0]


def test_segments_survive_a_kill_at_any_point(bucket):
  path, rows = as_path("gs://bucket/log/a.jsonl"), [{"step": n} for n in (1, 2, 2, 3)]
  log = Log(path, 0)
  for part in (rows[:1], rows[1:3], rows[3:]):
    log.write(*part)
  segments = {name: x for name, x in bucket.items() if name.startswith("log/a.jsonl.segments/")}
  assert len(segments) == 3 and read_rows(path) == rows
  log.close()
  bucket.update(segments)  # As if killed after joining them, and before deleting them.
  assert read_rows(path) == rows
  Log(path, 2).write({"step": 3, "again": True})
  assert read_rows(path) == [*rows[:3], {"step": 3, "again": True}]


def test_a_live_run_keeps_its_lease_and_a_finished_one_frees_it(short_leases):
  with (
    Workdir("gs://bucket/held").claim({}, ()),
    pytest.raises(UserError, match="Another run is live"),
    Workdir("gs://bucket/held").claim({}, ()),
  ):
    pass
  with Workdir("gs://bucket/held").claim({}, ()):
    pass


def test_a_silent_holder_loses_its_lease_and_may_then_not_write(short_leases, monkeypatch):
  folder = as_path("gs://bucket/silent/.leases")
  with monkeypatch.context() as suspended:
    suspended.setattr(workdir.Lease, "_keep", lambda self: None)
    first = workdir.Lease(folder)
  started = time.monotonic()
  second = workdir.Lease(folder)
  assert time.monotonic() - started > workdir.LIFE_SECONDS
  with pytest.raises(UserError, match="taken over"):
    first.check()
  second.check()
  second.release()


def test_only_one_of_two_rivals_gets_a_free_lease(monkeypatch):
  monkeypatch.setattr(
    workdir.Lease, "_numbers", lambda self: []
  )  # Both looked before either wrote.
  winner = workdir.Lease(as_path("gs://bucket/race"))
  with pytest.raises(workdir.Taken):
    workdir.Lease(as_path("gs://bucket/race"))
  winner.release()


@pytest.mark.parametrize(
  ("path", "message"), [("gs://typo/run", "bucket's name"), ("s3://bucket/run", "gs://BUCKET")]
)
def test_a_bad_path_is_named(path, message):
  with pytest.raises(UserError, match=message):
    rl4reason.train(tiny.config(), path)
