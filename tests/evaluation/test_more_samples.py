import dataclasses
import shutil

import pytest

import rl4reason
from rl4reason import UserError
from rl4reason.sampling.local import LocalGenerator
from rl4reason.workdirs.jsonl import read_rows
from tests import tiny

PROBLEMS = 6


def has_answer(example, response):
  return {"correct": float(example.answer in response.text), "short": -len(response.text) / 8}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
  rl4reason.train(tiny.config(steps=1), workdir := tmp_path_factory.mktemp("k") / "run")
  return workdir


@pytest.fixture
def sampled(monkeypatch):
  """Counts the responses to each problem as they are sampled. An entry of None is a crash."""
  counts, generate = [], LocalGenerator.generate

  def counting(*args):
    for responses in generate(*args):
      if counts == [None, len(responses), len(responses)]:
        raise KeyboardInterrupt
      counts.append(len(responses))
      yield responses

  monkeypatch.setattr(LocalGenerator, "generate", counting)
  return counts


def evaluation(trained, k, **changes):
  examples = rl4reason.load_examples("echo:test")[:PROBLEMS]
  return dataclasses.replace(rl4reason.EvalConfig(trained, [examples], k=k), **changes)


@pytest.mark.parametrize("changes", [{}, {"reward": has_answer}])
def test_raising_k_samples_only_what_is_new_and_survives_a_kill(
  trained, tmp_path, sampled, changes
):
  fresh = rl4reason.evaluate(evaluation(trained, 8, **changes), tmp_path / "fresh")
  rl4reason.evaluate(evaluation(trained, 2, **changes), raised := tmp_path / "raised")
  sampled[:] = [None]
  with pytest.raises(KeyboardInterrupt):
    rl4reason.evaluate(evaluation(trained, 5, **changes), raised)
  sampled.clear()
  results = rl4reason.evaluate(evaluation(trained, 8, **changes), raised)
  assert sampled == [3, 3, 6, 6, 6, 6]
  assert read_rows(raised / "responses.jsonl") == read_rows(tmp_path / "fresh/responses.jsonl")
  assert results | {"workdir": ""} == fresh | {"workdir": ""}
  with pytest.raises(UserError, match="raised but not lowered"):
    rl4reason.evaluate(evaluation(trained, 2, **changes), raised)


def test_an_evaluation_joins_its_runs_row_and_is_compared_in_pairs(trained, tmp_path):
  first = rl4reason.evaluate(evaluation(trained, 8), tmp_path / "first")
  second = rl4reason.evaluate(
    evaluation(trained, 8, seed=1), tmp_path / "b", against=[tmp_path / "first"]
  )
  found = second["against"]["first"]
  assert found["difference"] == pytest.approx(second["pass@1"] - first["pass@1"])
  assert found["low"] < 0 < found["high"] and found["p_value"] > 0.05
  assert list(found["differences"]) == ["pass@1", "pass@2", "pass@4", "pass@8"]

  shutil.copytree(tmp_path / "first", trained / "eval")
  table = rl4reason.report(trained)
  assert {row["method"] for row in table} == {"run"}
  assert {row["metric"]: row["mean"] for row in table}["pass@8"] == pytest.approx(first["pass@8"])
  rl4reason.train(tiny.config(steps=2), trained)  # The evaluation is now of older weights.
  assert len({row["method"] for row in rl4reason.report(trained)}) == 2
