"""Workdirs that earlier releases stored still open whole. See store.py."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import rl4reason
from rl4reason.runtime.metrics import read_rows
from rl4reason.runtime.workdir import FORMAT_VERSION
from tests import golden, tiny
from tests.formats import store

ARCHIVES = sorted(Path(__file__).parent.glob("v*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def runs(request, tmp_path, monkeypatch):
  with tarfile.open(request.param) as archive:
    archive.extractall(tmp_path, filter="data")
  monkeypatch.chdir(tmp_path)
  return json.loads(Path("runs.json").read_text())


def logs(name):
  return {path: path.read_bytes() for path in Path(name).glob("*.jsonl")}


def test_the_current_version_has_an_archive():
  assert f"v{FORMAT_VERSION}.tar.xz" in [path.name for path in ARCHIVES]


@pytest.mark.parametrize("name", ["rl", "es", "vision", "matwm"])
def test_stored_weights_do_what_they_did(runs, name):
  np.testing.assert_allclose(store.behaviour(name), runs[name]["behaviour"], atol=1e-5)


@pytest.mark.parametrize("name", ["rl", "es", "vision", "matwm"])
def test_stored_training_goes_on(run, runs, name):
  before = tiny.metrics(Path(name))
  status, _, err = run(*store.arguments(runs[name]["command"], name), "--config.steps=3")
  after = tiny.metrics(Path(name))
  assert status == 0 and "Resuming" in err
  assert len(after) > len(before) and after[: len(before)] == before
  golden.check(f"v1_{name}", after[len(before) :])


@pytest.mark.parametrize("name", ["eval", "consistency", "rh-auc", "search", "questions"])
def test_stored_work_is_not_done_again(run, runs, name):
  before, results = logs(name), Path(name, "results.json")
  stored = json.loads(results.read_text()) if results.exists() else {}
  status, out, err = run(*store.arguments(runs[name]["command"], name))
  assert status == 0 and before and logs(name) == before, err
  assert json.loads(out.splitlines()[0]).keys() >= stored.keys()


def test_stored_results_are_read(runs):
  assert rl4reason.load_examples(rl4reason.Dataset("questions", split="test"))[0].images
  assert "pass@2" in rl4reason.evaluate_stored("eval", rl4reason.CorrectAnswer("last-number"))
  table = rl4reason.report(["rl", "es", "vision", "eval"], ["report.html", "figure.pdf"])
  assert "<img" in Path("report.html").read_text() and "Step 1" in Path("report.html").read_text()
  assert table[0]["mean"] == json.loads(Path("rl/results.json").read_text())["accuracy_after"]
  assert "pass@2" in [row["metric"] for row in table]
  assert rl4reason.report("matwm", ["report.html", "figure.pdf"])[0]["metric"] == "return"
  assert len(list(rl4reason.read_rollouts("rl"))) == len(read_rows(Path("rl/samples.jsonl")))


def test_stored_training_is_forked(run, runs):
  before = tiny.metrics(Path("rl"))
  command = store.arguments(runs["rl"]["command"], "fork")
  status, _, err = run(*command, "--config.steps=3", "--fork=rl")
  assert status == 0, err
  golden.check("v1_rl", tiny.metrics(Path("fork"))[len(before) :])
