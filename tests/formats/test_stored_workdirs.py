"""Workdirs that earlier releases stored still open whole. See store.py."""

import json
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

import rl4reason
from rl4reason.sandbox.programs import sandbox_obstacle
from rl4reason.workdirs.jsonl import read_rows
from rl4reason.workdirs.workdir import FORMAT_VERSION
from tests import golden, tiny
from tests.formats import store

ARCHIVES = sorted(Path(__file__).parent.glob("v*.tar.xz"))
with_inputs = pytest.mark.parametrize("archive", ARCHIVES[1:], ids=lambda path: path.name)


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def archive(request):
  return request.param


@pytest.fixture
def runs(archive, tmp_path, monkeypatch):
  with tarfile.open(archive) as file:
    file.extractall(tmp_path, filter="data")
  monkeypatch.chdir(tmp_path)
  return json.loads(Path("runs.json").read_text())


def check_golden(archive, name, rows):
  golden.check(f"{archive.name.partition('.')[0]}_{name}", rows)


def command_of(runs, name, workdir=None):
  """A stored run's own command. Another version of Python has other bytecode, which is an edit."""
  command = store.arguments(runs[name]["command"], workdir or name)
  is_edited = sys.version_info[:2] != (3, 11) and "--config=own.py" in command
  return command + ['--config.allow_edits=["reward","guide","objective.loss"]'] * is_edited


def assert_holds(found, stored):
  """Requires every stored figure, but allows new ones, and intervals that are computed anew."""
  if isinstance(stored, dict):
    for key in stored.keys() - {"workdir", "intervals", "low", "high"}:
      assert_holds(found[key], stored[key])
  else:
    assert found == (pytest.approx(stored) if isinstance(stored, float) else stored)


def logs(name):
  return {path: path.read_bytes() for path in Path(name).glob("*.jsonl")}


def test_the_current_version_has_an_archive():
  assert f"v{FORMAT_VERSION}.tar.xz" in [path.name for path in ARCHIVES]


@pytest.mark.parametrize("name", ["rl", "es", "vision", "matwm"])
def test_stored_weights_do_what_they_did(runs, name):
  np.testing.assert_allclose(store.behaviour(name), runs[name]["behaviour"], atol=1e-5)


@pytest.mark.parametrize("name", ["rl", "es", "vision", "matwm"])
def test_stored_training_goes_on(run, archive, runs, name):
  before = tiny.metrics(Path(name))
  status, _, err = run(*store.arguments(runs[name]["command"], name), "--config.steps=3")
  after = tiny.metrics(Path(name))
  assert status == 0 and "Resuming" in err
  assert len(after) > len(before) and after[: len(before)] == before
  check_golden(archive, name, after[len(before) :])


@pytest.mark.parametrize("name", ["eval", "consistency", "rh-auc", "search", "questions"])
def test_stored_work_is_not_done_again(run, runs, name):
  before, results = logs(name), Path(name, "results.json")
  stored = json.loads(results.read_text()) if results.exists() else {}
  status, out, err = run(*store.arguments(runs[name]["command"], name))
  assert status == 0 and before and logs(name) == before, err
  assert_holds(json.loads(out.splitlines()[0]), stored)


def test_stored_results_are_read(runs):
  assert rl4reason.load_examples(rl4reason.Dataset("questions", split="test"))[0].images
  assert "pass@2" in rl4reason.evaluate_stored("eval", rl4reason.CorrectAnswer("last-number"))
  table = rl4reason.report(["rl", "es", "vision", "eval"], ["report.html", "figure.pdf"])
  assert "<img" in Path("report.html").read_text()
  assert tiny.browsable_groups(Path("report.html"))[0]["step"] == 1
  assert table[0]["mean"] == json.loads(Path("rl/results.json").read_text())["accuracy_after"]
  assert "pass@2" in [row["metric"] for row in table]
  assert rl4reason.report("matwm", ["report.html", "figure.pdf"])[0]["metric"] == "return"
  stored = 16 if Path("rl/rollouts").exists() else len(read_rows(Path("rl/samples.jsonl")))
  assert len(list(rl4reason.read_rollouts("rl"))) == stored


def test_stored_training_is_forked(run, archive, runs):
  before = tiny.metrics(Path("rl"))
  command = store.arguments(runs["rl"]["command"], "fork")
  status, _, err = run(*command, "--config.steps=3", "--fork=rl")
  assert status == 0, err
  check_golden(archive, "rl", tiny.metrics(Path("fork"))[len(before) :])


@with_inputs
@pytest.mark.parametrize("name", ["own", "own-fork"])
def test_a_run_with_a_users_code_goes_on(run, archive, runs, name):
  before = tiny.metrics(Path(name))
  rollouts = list(rl4reason.read_rollouts(name))
  status, _, err = run(*command_of(runs, name), "--config.steps=3")
  assert status == 0 and "Resuming" in err, err
  check_golden(archive, name, tiny.metrics(Path(name))[len(before) :])
  assert rollouts and list(rl4reason.read_rollouts(name))[: len(rollouts)] == rollouts


@with_inputs
@pytest.mark.parametrize(
  ("file", "old", "new"), [("own.py", "0.01", "0.02"), ("digits.csv", "1003", "1013")]
)
def test_a_stored_run_notices_an_edit(run, runs, file, old, new):
  Path(file).write_text(Path(file).read_text().replace(old, new))
  status, _, err = run(*store.arguments(runs["own"]["command"], "own"), "--config.steps=3")
  assert status == 1 and "have changed" in err


@with_inputs
@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="The digest is of 3.11's bytecode.")
def test_an_evaluation_with_a_users_reward_is_not_done_again(run, runs):
  before, stored = logs("own-eval"), json.loads(Path("own-eval/results.json").read_text())
  status, out, err = run(*command_of(runs, "own-eval"))
  assert status == 0 and logs("own-eval") == before, err
  assert_holds(json.loads(out), stored)


@with_inputs
def test_a_run_whose_files_are_now_read_otherwise_opens_exports_and_forks(run, runs):
  np.testing.assert_allclose(store.behaviour("reread"), runs["reread"]["behaviour"], atol=1e-5)
  assert run("export", "--workdir=reread", "--output=exported")[0] == 0
  assert run("eval", "--responses=reread-eval")[0] == 0
  status, _, err = run(*command_of(runs, "reread"), "--config.steps=3")
  assert status == 1 and "--fork=" in err
  status, _, err = run(*command_of(runs, "reread", "fork"), "--config.steps=3", "--fork=reread")
  assert status == 0 and tiny.metrics(Path("fork"))[:-1] == tiny.metrics(Path("reread")), err
  assert "$$\ne^" in list(rl4reason.read_rollouts("fork"))[-1]["question"]


@with_inputs
@pytest.mark.skipif(bool(sandbox_obstacle()), reason="It needs bubblewrap.")
def test_a_run_with_a_row_that_is_now_ungradable_goes_on(run, runs):
  status, _, err = run(*command_of(runs, "code"), "--config.steps=3")
  assert status == 0 and len(tiny.metrics(Path("code"))) == 3 and "where the run had 6" in err
