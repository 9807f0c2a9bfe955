"""A stored run or result serves only the inputs that made it, and holds none of their secrets."""

import dataclasses
import functools
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import rl4reason
from rl4reason import Example, UserError
from rl4reason.evaluation.reporting.runs import read_experiments
from rl4reason.workdirs.identity import code_digest, data_digest
from tests import tiny

SOURCE = """
import collections, functools, re
import rl4reason

API_KEY, WEIGHT, PATTERN, WORDS = "sk-1", 0.5, re.compile("a+"), {"x", "y", "z"}

@functools.cache
def helper(text):
  return len(text)

class Digit:
  def __init__(self, place):
    self.place = place

  def __call__(self, example, response, bonus=0):
    '''The docstring.'''
    return WEIGHT * helper(API_KEY) + bonus + bool(PATTERN.match("")) + ("x" in WORDS)

def get_config():
  config = rl4reason.Config()
  config.reward = Digit(0)
  return config
"""


def config(**changes):
  return tiny.config(**{"steps": 1, "data__eval": None} | changes)


class Digit:
  def __init__(self, place):
    self.place, self.calls = place, 0

  def __call__(self, example, response):
    self.calls += 1
    return float(response.text[:1] == example.question[self.place])


@pytest.mark.parametrize(
  ("old", "new", "is_edit"),
  [
    ("Digit(0)", "Digit(2)", True),
    ("WEIGHT * helper", "WEIGHT + helper", True),
    ("0.5", "0.6", True),
    ("len(text)", "len(text) + 1", True),
    ('"a+"', '"b+"', True),
    ("bonus=0", "bonus=1", True),
    ('"z"', '"w"', True),
    ("The docstring.", "Other words.", False),
    ("class Digit:", "# A comment.\n\nclass Digit:", False),
    ("sk-1", "sk-2", False),
  ],
)
def test_what_counts_as_an_edit(tmp_path, old, new, is_edit):
  from rl4reason.workdirs.identity import code_digest

  (tmp_path / "a.py").write_text(SOURCE)
  (tmp_path / "b.py").write_text(SOURCE.replace(old, new))
  a, b = (code_digest(rl4reason.load_config(tmp_path / x).reward) for x in ("a.py", "b.py"))
  assert (a != b) == is_edit


def test_a_digest_is_the_same_in_every_process(tmp_path):
  script = SOURCE + "from rl4reason.workdirs.identity import *; print(code_digest(Digit(0)))"
  command = [sys.executable, "-c", script]
  assert len({subprocess.check_output(command, env={"PYTHONHASHSEED": x}) for x in "12"}) == 1


def test_an_edited_reward_needs_leave_which_is_recorded_and_reported_apart(tmp_path):
  counting = Digit(0)
  for steps in (1, 2):  # The run itself moves the counter, which is no edit.
    rl4reason.train(config(steps=steps, reward=counting), tmp_path / "a")
  rl4reason.train(config(steps=2, reward=counting, seed=1), tmp_path / "b")
  rl4reason.train(config(steps=2, reward=Digit(2), seed=2), tmp_path / "c")
  assert list(map(len, read_experiments([tmp_path]).values())) == [2, 1]

  with pytest.raises(UserError, match=r"reward have changed.*allow_edits=reward"):
    rl4reason.train(config(steps=3, reward=Digit(2)), tmp_path / "a")
  rl4reason.train(config(steps=3, reward=Digit(2), allow_edits="reward"), tmp_path / "a")
  (edit,) = rl4reason.train(config(steps=3, reward=Digit(2)), tmp_path / "a")["edits"]
  assert (edit["input"], edit["at"]) == ("reward", 2)
  assert json.loads((tmp_path / "a/config.json").read_text())["edits"] == [edit]


@pytest.mark.parametrize("field", [{"extra": {"numbers": [5]}}, {"alternatives": ("2",)}])
def test_every_field_of_the_data_counts(tmp_path, field):
  rl4reason.train(config(steps=0, data__train=[Example("1", "1")]), tmp_path)
  before = json.loads((tmp_path / "config.json").read_text())
  with pytest.raises(UserError, match=r"have changed|another config"):
    rl4reason.train(config(data__train=[Example("1", "1", **field)]), tmp_path)
  assert json.loads((tmp_path / "config.json").read_text()) == before


def test_a_rows_extra_fields_count(tmp_path):
  data, row = tmp_path / "a.json", '{"question": "1", "answer": "1", "numbers": [%d]}'
  data.write_text(row % 1)
  rl4reason.train(config(steps=0, data__train=data), tmp_path / "run")
  data.write_text(row % 2)
  with pytest.raises(UserError, match="examples have changed"):
    rl4reason.train(config(data__train=data), tmp_path / "run")


def judge(*args, **options):
  return 0.0


@dataclasses.dataclass
class Judge:
  headers: dict

  __call__ = judge


@pytest.mark.parametrize(
  "reward",
  [
    functools.partial(judge, api_key="sk-secret"),
    functools.partial(judge, "sk-secret"),
    functools.partial(judge, url="https://me:sk-secret@localhost"),
    Judge({"X-Custom": "sk-secret"}),
  ],
)
def test_no_secret_is_stored(tmp_path, reward):
  for _ in range(2):
    rl4reason.train(config(steps=0, reward=reward), tmp_path)
  assert not [x for x in tmp_path.rglob("*") if x.is_file() and b"sk-secret" in x.read_bytes()]


def test_a_key_that_an_older_run_stored_is_removed_and_may_be_rotated(tmp_path):
  reward = functools.partial(judge, api_key="sk-old", mode="strict")
  rl4reason.train(config(steps=0, reward=reward), tmp_path)
  stored = json.loads((tmp_path / "config.json").read_text())
  stored["reward"] |= {"api_key": "sk-old", "mode": "strict"}
  (tmp_path / "config.json").write_text(json.dumps(stored))
  rl4reason.train(config(steps=0, reward=functools.partial(reward, api_key="sk-new")), tmp_path)
  assert "sk-" not in (tmp_path / "config.json").read_text()


def test_a_retrained_workdir_is_evaluated_again_and_noticed_as_a_start(tmp_path, monkeypatch):
  def evaluated(place):
    shutil.rmtree("run", ignore_errors=True)
    monkeypatch.setenv("PLACE", place)
    rl4reason.train(config(reward=reward), "run")
    settings = rl4reason.EvalConfig("run", [rl4reason.Dataset("echo:test", limit=2)])
    settings.reward = rl4reason.CorrectAnswer("last-number")
    return rl4reason.evaluate(settings)["workdir"]

  def reward(example, response):
    return Digit(int(sys.modules["os"].environ["PLACE"]))(example, response)

  monkeypatch.chdir(tmp_path)
  first = evaluated("0")
  rl4reason.train(config(steps=0, model__path="run"), "next")
  assert evaluated("2") != first
  with pytest.raises(UserError, match="weights have changed"):
    rl4reason.train(config(model__path="run"), "next")


def test_a_hub_models_commit_is_stored_and_may_be_given(tmp_path, monkeypatch):
  from rl4reason.models.model import write_folder

  repository, commits = tmp_path / "cache/models--lab--model", ["a" * 40, "b" * 40]
  for seed, commit in enumerate(commits):
    write_folder(tiny.model(seed=seed), repository / "snapshots" / commit)
  (repository / "refs").mkdir()
  (repository / "refs/main").write_text(commits[1])
  monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
  monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
  rl4reason.train(config(steps=0, model__path="lab/model"), tmp_path / "run")
  assert commits[1] in (tmp_path / "run/config.json").read_text()
  pinned = rl4reason.load_model(f"lab/model@{commits[0]}")
  tiny.assert_trees_close(pinned.variables, tiny.model(seed=0).variables, 0)


def test_digests_stay_those_that_stored_runs_hold():
  extra = {"x": [1.5, None, {"k": b"b"}], "a": np.arange(3), "s": {1, 2}}
  chat = [{"role": "system", "content": "s"}, {"role": "user", "content": "u"}]
  first = Example("q", "1", "s", options={"A": "1"}, level=2, extra=extra)
  assert data_digest([first, Example.from_chat(chat, "2")]) == "392ccc9f9b50cabf"
  ours = {
    "d56a9f29a626619f": rl4reason.CorrectAnswer("####"),
    "1251ccf129f6efb4": rl4reason.UnitTests(),
    "6812c1c3d22596dc": rl4reason.Judge("http://127.0.0.1:1/v1", "m"),
    "0cea209f33846474": rl4reason.AdaBack(unaided_share=0.15),
  }
  assert [code_digest([part]) for part in ours.values()] == list(ours)
