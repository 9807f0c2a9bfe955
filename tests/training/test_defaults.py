"""With nothing but defaults, a run trains what it says and reports what it measured."""

import json
import logging

import pytest

import rl4reason
from rl4reason import CorrectAnswer, Example, Stage, UserError
from rl4reason.experiments.sweep import planned_runs
from rl4reason.models.scratch import ScratchConfig
from rl4reason.workdirs.jsonl import read_rows
from tests import tiny

GSM8K = [Example(f"{n} + 1?", str(n + 1), f"Add one.\n#### {n + 1}") for n in range(4)]

STAGED = """
import rl4reason

def get_config():
  config = rl4reason.load_config("grpo_tiny")
  config.stages = [rl4reason.Stage(name, {"optimizer.learning_rate": 1e-3}) for name in "ab"]
  return config
"""


def config(**changes):
  return tiny.config(**{"steps": 1, "data__eval": None} | changes)


def plain_config(**changes):
  """The default prompt and reward, on a random model that can spell them."""
  small = {"prompts_per_step": 4, "model__scratch": ScratchConfig(1, 16, 2)}
  return config(**{"reward": CorrectAnswer(), "data__train": GSM8K} | small | changes)


def test_the_prompt_asks_for_the_box_and_the_expert_gives_one(tmp_path, caplog):
  wrong = Example("9 + 1?", "10", "Add two.\n#### 11")
  with caplog.at_level(logging.INFO, "rl4reason"):
    results = rl4reason.train(plain_config(guide="luffy", data__train=[*GSM8K, wrong]), tmp_path)
  assert "boxed{}" in caplog.text.partition("A prompt:")[2].splitlines()[0]
  assert tiny.metrics(tmp_path)[0]["reward_expert"] == 1
  assert results["left_out"] == {"train_trace_wrong": 1}


@pytest.mark.parametrize("changes", [{"guide": "luffy"}, {"method": "sft", "data__eval": GSM8K}])
def test_traces_that_can_earn_nothing_are_refused_before_training(tmp_path, changes):
  examples = [Example("5 + 1?", "6", "It is six.")]
  with pytest.raises(UserError, match="answer_format"):
    rl4reason.train(plain_config(data__train=examples, **changes), tmp_path)
  assert not (tmp_path / "config.json").exists()


def test_a_trace_is_limited_only_by_the_context(tmp_path):
  examples = [Example("1", "1", "0" * 2100 + "\n1")]
  changes = {"data__train": examples, "model__scratch__context": 4096, "guide": "r3"}
  assert rl4reason.train(config(steps=0, **changes), tmp_path)["left_out"] == {}


def test_a_shaped_reward_logs_the_true_accuracy_or_none(tmp_path):
  def shaped(example, response):
    return CorrectAnswer("last-number")(example, response) - 0.001 * len(response.tokens)

  def opaque(example, response):
    return float(shaped(example, response))

  rows, results = [], []
  for name, reward in {"plain": CorrectAnswer("last-number"), "a": shaped, "b": opaque}.items():
    results.append(rl4reason.train(config(reward=reward, data__eval="echo:test"), tmp_path / name))
    rows += tiny.metrics(tmp_path / name)
  assert rows[0]["accuracy"] == rows[1]["accuracy"] > 0 and "accuracy" not in rows[2]
  assert results[2]["accuracy_after"] is None and results[2]["reward_after"] is not None
  with pytest.raises(UserError, match="must know which responses are right"):
    rl4reason.train(config(reward=opaque, objective="rejection"), tmp_path / "c")


def test_steps_at_a_rate_of_zero_are_refused(run, tmp_path):
  flags = ["--config=grpo_quickstart", "--config.steps=500", "--config.model.path=nowhere/at/all"]
  status, _, err = run("train", *flags, f"--workdir={tmp_path}")
  assert status == 1 and "452 of steps=500" in err and "decay_steps=500" in err


@pytest.mark.parametrize(
  ("name", "varied"),
  [
    ("drive_r1_tiny", {"objective.clip_high": ["0.2", "0.20"]}),
    ("staged.py", {"optimizer.learning_rate": ["1e-6", "1e-1"]}),
    ("es_tiny", {"optimizer.learning_rate": ["1e-6", "1e-1"]}),
    ("sft_tiny", {"objective": ["grpo", "dapo"]}),
    ("grpo_tiny", {"es.sigma": ["0.1", "0.2"]}),
    ("grpo_tiny", {"objective.dual_clip": ["2", "5"]}),
  ],
)
def test_a_sweep_of_a_key_that_has_no_effect_is_refused(tmp_path, monkeypatch, name, varied):
  monkeypatch.chdir(tmp_path)
  (tmp_path / "staged.py").write_text(STAGED)
  with pytest.raises(UserError, match=r"would be the same run|would change nothing"):
    planned_runs([name], [0], varied, {})


@pytest.mark.parametrize("objective", ["gspo", "dapo"])
def test_an_objective_that_needs_several_updates_takes_them(tmp_path, objective):
  rl4reason.train(config(objective=objective, optimizer__learning_rate=0.05), tmp_path / "a")
  assert tiny.metrics(tmp_path / "a")[0]["clipped"] > 0
  with pytest.raises(UserError, match="plain GRPO"):
    rl4reason.train(config(objective="gspo", mini_batches=1), tmp_path / "b")


def test_es_is_greedy_unless_told_otherwise_and_stages_choose_for_themselves(tmp_path):
  def stored(name, **changes):
    for _ in range(2):  # The second time resumes.
      rl4reason.train(config(steps=0, **changes), tmp_path / name)
    return json.loads((tmp_path / name / "config.json").read_text())

  assert stored("a", method="es")["sampling"]["temperature"] == 0
  assert stored("b", method="es", sampling__temperature=1.0)["sampling"]["temperature"] == 1
  staged = stored("c", stages=[Stage("rl"), Stage("es", {"method": "es"})])
  assert [x["changes"].get("sampling.temperature") for x in staged["stages"]] == [None, 0]


def test_held_out_questions_are_not_trained_on_and_every_benchmark_is_evaluated(tmp_path):
  held_out = [Example(f"{n}", "1", extra={"data_source": "ab"[n // 4]}) for n in range(8)]
  held_out.append(Example("9" * 1500, "1", extra={"data_source": "c"}))
  changes = {"data__train": held_out[:8], "data__eval": held_out, "prompts_per_step": 16}
  with pytest.raises(
    UserError, match=r"8 of 8 examples have a question that is also in data\.eval"
  ):
    rl4reason.train(config(**changes, evaluation__problems=None), tmp_path)
  results = rl4reason.train(config(**changes, evaluation__problems=3), tmp_path)
  assert [sample["question"] for sample in results["samples_after"]] == ["0", "4"]
  assert results["left_out"] == {"eval_too_long": 1, "train_also_in_eval": 2}
  assert len((tmp_path / "train_questions.txt").read_text().split()) == 6


def test_evaluation_uses_the_runs_prompt_format_and_limit(run, tmp_path):
  changes = {"prompt__prefill": "7\n", "prompt__template": "{question}\n", "evaluation__k": 2}
  changes |= {
    "sampling__ignore_stop_tokens": True,
    "evaluation__sampling__ignore_stop_tokens": True,
  }
  rl4reason.train(config(steps=0, data__eval="echo:test", **changes), tmp_path / "run")
  rl4reason.export(tmp_path / "run", tmp_path / "export")
  (generations,) = (tmp_path / "run/generations").iterdir()
  assert max(len(x) for row in read_rows(generations) for x in row["responses"]) <= 2 + 4 * 5

  for name in ("run", "export"):
    flags = [f"--model-path={tmp_path / name}", "--eval-dataset=echo:test", "--limit=8", "--k=4"]
    workdir = tmp_path / f"eval-{name}"
    results = json.loads(run("eval", *flags, f"--workdir={workdir}")[1])
    stored = json.loads((workdir / "config.json").read_text())
    assert (stored["prompt"]["prefill"], stored["sampling"]["max_new_tokens"]) == ("7\n", 4)
    assert results["no_answer"] < 1
    assert json.loads(run("eval", f"--responses={workdir}")[1])["no_answer"] == results["no_answer"]
