"""The whole loop, on grpo_tiny."""

import dataclasses
import json
import logging
import re
import shutil
import signal

import jax
import numpy as np
import pytest
from tensorboardX.proto import event_pb2

import rl4reason
from rl4reason import CorrectAnswer, Example, Stage, UserError
from rl4reason.runtime.signals import Stopped
from rl4reason.workdirs.jsonl import read_rows
from tests import tiny
from tests.tiny import slow


def weights(path, **options):
  return jax.device_get(rl4reason.load_model(path, tiny.mesh(), **options).variables)


def assert_same_weights(a, b):
  jax.tree.map(np.testing.assert_array_equal, a, b)


def saved_steps(workdir):
  return sorted(int(path.name) for path in (workdir / "checkpoints").iterdir())


def board_steps(workdir, tag):
  steps = []
  for path in (workdir / "tensorboard").iterdir():
    data = path.read_bytes()
    while data:  # A record is its length, a checksum, the event, and a checksum.
      size = int.from_bytes(data[:8], "little")
      event, data = event_pb2.Event.FromString(data[12 : 12 + size]), data[16 + size :]
      steps += [event.step for value in event.summary.value if value.tag == tag]
  return steps


class Hooked:
  """The usual reward, which first calls `hook` with the number of calls so far."""

  def __init__(self, hook=lambda calls: None):
    self.hook, self.calls = hook, 0

  def __call__(self, example, response):
    self.hook(self.calls)
    self.calls += 1
    return CorrectAnswer("last-number")(example, response)


ROWS = 16 * 8


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
  workdir = tmp_path_factory.mktemp("finished")
  rl4reason.train(tiny.config(logging__pictures=True), workdir)
  return workdir


@pytest.mark.slow  # tests/cli/test_commands.py sees GRPO learn.
@pytest.mark.parametrize("objective", ["grpo", "dr_grpo", "dapo", "gspo", "rloo"])
def test_each_objective_learns(tmp_path, objective):
  config = rl4reason.load_config("grpo_tiny")
  config.objective, config.mesh.fsdp = rl4reason.Objective.named(objective), 1
  if objective in ("dapo", "gspo"):  # With 4 updates a step, the config's rate upsets GRPO too.
    config.optimizer.learning_rate /= 2
  results = rl4reason.train(config, tmp_path)
  rewards = [row["reward"] for row in tiny.metrics(tmp_path)]
  assert np.mean(rewards[-5:]) > np.mean(rewards[:5]) + 0.3
  assert results["accuracy_after"] > results["accuracy_before"] + 0.4


def test_a_workdir_holds_the_whole_record(finished):
  assert json.loads((finished / "config.json").read_text())["format_version"] == 1
  rows = read_rows(finished / "metrics.jsonl")
  assert [row["step"] for row in rows] == board_steps(finished, "reward") == [1, 2, 3, 4]
  for row in rows:
    assert row["grad_norm"] > 0 and row["logprob_gap"] < 1e-5
    assert row["seconds"] >= row["seconds_sample"] + row["seconds_reward"] + row["seconds_update"]
    assert row["generated_tokens"] == row["length"] * ROWS
    assert {
      "entropy",
      "truncated",
      "all_right",
      "all_wrong",
      "decode_steps",
      "occupancy",
    } < row.keys()
  results = json.loads((finished / "results.json").read_text())
  evaluations = read_rows(finished / "evaluations.jsonl")
  assert [row["accuracy"] for row in evaluations] == [
    results["accuracy_before"],
    results["accuracy_after"],
  ]
  assert results["param_bytes_per_device"] == sum(
    x.nbytes for x in jax.tree.leaves(weights(finished))
  )
  assert len(read_rows(finished / "samples.jsonl")) == 8
  assert (finished / "reward.png").read_bytes().startswith(b"\x89PNG")


def test_eight_devices_resume_a_one_device_run_and_give_its_metrics(finished, tmp_path):
  one = rl4reason.train(tiny.config(steps=2), tmp_path)
  mesh = {"mesh__data": 2, "mesh__fsdp": 2, "mesh__tensor": 2}
  eight = rl4reason.train(
    tiny.config(micro_batch_tokens=128, logging__samples_every=1, **mesh), tmp_path
  )
  assert eight["param_bytes_per_device"] < one["param_bytes_per_device"] / 3.9
  for found, expected in zip(tiny.metrics(tmp_path), tiny.metrics(finished), strict=True):
    assert found == pytest.approx(expected, rel=1e-3, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 4])
def test_a_resume_across_an_epoch_keeps_the_data_order_and_the_reference(finished, tmp_path, rank):
  rl4reason.export(finished, tmp_path / "start")
  examples = [Example(f"{n:03}", str(n % 10)) for n in range(24)]
  changes = {"data__train": examples, "model__path": tmp_path / "start", "model__lora_rank": rank}
  changes |= {"objective__kl": 0.1, "mini_batches": 2, "optimizer__warmup_steps": 4}
  rl4reason.train(tiny.config(steps=5, **changes), tmp_path / "whole")
  rl4reason.train(tiny.config(steps=3, **changes), tmp_path / "parts")
  shutil.rmtree(tmp_path / "start")  # A workdir stands alone.
  rl4reason.train(tiny.config(steps=5, **changes), tmp_path / "parts")
  rows = tiny.metrics(tmp_path / "parts")
  assert rows == tiny.metrics(tmp_path / "whole") and rows[3]["kl"] > 0
  assert board_steps(tmp_path / "parts", "reward") == [1, 2, 3, 4, 5]

  rl4reason.export(tmp_path / "parts", tmp_path / "end")
  # The export merges the adapters on 8 devices, which rounds differently from one.
  tiny.assert_trees_close(weights(tmp_path / "end"), weights(tmp_path / "whole"), 1e-6)
  assert_same_weights(weights(tmp_path / "parts"), weights(tmp_path / "whole"))
  start, end = (weights(path)["params"] for path in (finished, tmp_path / "end"))
  assert not np.allclose(start["layers"]["up"]["weight"], end["layers"]["up"]["weight"])
  assert np.array_equal(start["embedding"], end["embedding"]) == bool(rank)


@pytest.mark.parametrize("mesh", [{}, *slow({"mesh__fsdp": 4, "mesh__tensor": 2})])
def test_a_warm_step_compiles_nothing(tmp_path, mesh):
  events, seen = [], []

  def listen(event, seconds, **_):
    if "backend_compile" in event:
      events.append(event)

  reward = Hooked(lambda calls: seen.append(len(events)))
  config = tiny.config(steps=6, data__eval=None, reward=reward, objective__kl=0.1, epochs=2, **mesh)
  config.optimizer.warmup_steps = 6
  jax.monitoring.register_event_duration_secs_listener(listen)
  rl4reason.train(config, tmp_path)
  jax.monitoring.unregister_event_duration_listener(listen)
  assert seen[0] < seen[ROWS] == seen[-1]


@pytest.mark.slow
def test_the_best_checkpoint_is_kept_beside_the_latest(tmp_path):
  held_out = Example("123", "3")

  def config(steps):
    marks = iter([0, 0, 1, 0, 0])

    def reward(example, response):
      return next(marks) if example is held_out else CorrectAnswer("last-number")(example, response)

    return tiny.config(
      steps=steps, reward=reward, data__eval=[held_out], evaluation__every=1, checkpoint_every=1
    )

  results = rl4reason.train(config(4), tmp_path / "long")
  assert (results["best_step"], results["accuracy_best"], results["accuracy_after"]) == (2, 1, 0)
  assert saved_steps(tmp_path / "long") == [2, 3, 4]
  rl4reason.train(config(2), tmp_path / "short")
  assert_same_weights(weights(tmp_path / "long", checkpoint="best"), weights(tmp_path / "short"))


@pytest.mark.slow
def test_the_lenient_baseline_gets_four_times_the_tokens(tmp_path):
  def results(name, tokens, **changes):
    config = tiny.config(
      steps=0, sampling__max_new_tokens=tokens, evaluation__problems=None, **changes
    )
    return rl4reason.train(config, tmp_path / name)

  def anywhere(example, response):
    return int(example.answer) in map(int, re.findall(r"\d+", response.text))

  both = results("both", 2, evaluation__lenient_baseline=True)
  assert both | {"accuracy_before_lenient": None} == results("strict", 2)
  results("longer", 8, reward=anywhere)
  strict, longer = (
    np.array([row["scores"]["correct"][0] for row in read_rows(tmp_path / x / "held_out/0.jsonl")])
    for x in ("strict", "longer")
  )
  # A response that is right within the usual limit counts, whatever it goes on to write.
  assert both["accuracy_before_lenient"] == np.maximum(strict, longer).mean() > strict.mean()


def test_a_reward_that_raises_names_the_example_and_loses_no_step(finished, tmp_path):
  def hook(calls):
    if calls == 16 + 2 * ROWS + 20:
      raise KeyError("oops")

  with pytest.raises(
    UserError, match=r"KeyError: 'oops' \(test_rl.py, line \d+\).*echo:train, problem \d+"
  ):
    rl4reason.train(tiny.config(reward=Hooked(hook)), tmp_path)
  assert saved_steps(tmp_path) == [0, 2]
  rl4reason.train(tiny.config(reward=Hooked()), tmp_path)
  assert tiny.metrics(tmp_path) == tiny.metrics(finished)


@pytest.mark.parametrize(("when", "step"), [(3, 0), (16 + ROWS + 5, 1), (16 + 4 * ROWS + 5, 4)])
def test_sigterm_saves_the_last_finished_step(finished, tmp_path, when, step):
  reward = Hooked(lambda calls: calls == when and signal.raise_signal(signal.SIGTERM))
  with pytest.raises(Stopped):
    rl4reason.train(tiny.config(reward=reward), tmp_path)
  assert saved_steps(tmp_path) == sorted({0, step})
  results = rl4reason.train(tiny.config(reward=Hooked(), allow_edits=["reward"]), tmp_path)
  assert results.pop("edits")[0]["at"] == step
  assert tiny.metrics(tmp_path) == tiny.metrics(finished)
  assert results == json.loads((finished / "results.json").read_text())


def test_a_changed_config_is_refused_with_the_difference(finished):
  before = {path: path.read_bytes() for path in finished.rglob("*.json*")}
  with pytest.raises(UserError, match=r"objective.kl: 0.0 -> 0.5\n  seed: 0 -> 1\n"):
    rl4reason.train(tiny.config(seed=1, objective__kl=0.5, steps=9), finished)
  assert before == {path: path.read_bytes() for path in finished.rglob("*.json*")}


def test_changed_data_is_refused_and_bad_input_does_not_bind_a_workdir(tmp_path):
  data, workdir = tmp_path / "data.jsonl", tmp_path / "run"
  data.write_text('{"question": "12", "answer": "2"}')
  with pytest.raises(UserError, match="over 2 tokens"):
    rl4reason.train(tiny.config(data__train=data, data__max_prompt_tokens=2), workdir)
  rl4reason.train(tiny.config(steps=0, data__train=data), workdir)
  data.write_text('{"question": "13", "answer": "3"}')
  with pytest.raises(UserError, match="have changed"):
    rl4reason.train(tiny.config(data__train=data), workdir)


def test_unusable_examples_and_a_lack_of_signal_are_reported(tmp_path, caplog):
  examples = [Example("1", "123456789"), Example("2", "two"), Example("3" * 2000, "3")]
  examples.append(Example("four", "123456789"))
  with caplog.at_level(logging.WARNING, "rl4reason"):
    rl4reason.train(tiny.config(steps=1, data__train=examples, data__eval=None), tmp_path)
  assert "1 of 4 examples have an answer that the reward cannot grade: '2'" in caplog.text
  assert "1 of 3 prompts hold characters that the tokenizer lacks: 'four'" in caplog.text
  assert "1 of 3 examples have a prompt over 1024 tokens" in caplog.text
  assert "no group has a learning signal" in caplog.text


def test_non_finite_updates_are_counted_and_leave_valid_json(tmp_path):
  def huge(example, response):
    return 1e37 * response.tokens[0]

  results = rl4reason.train(tiny.config(steps=2, objective="dr_grpo", reward=huge), tmp_path)
  assert results["skipped_updates"] == 2
  assert [(row["skipped_updates"], row["grad_norm"]) for row in tiny.metrics(tmp_path)] == [
    (1, None)
  ] * 2
  assert all(np.isfinite(x).all() for x in jax.tree.leaves(weights(tmp_path)))


@pytest.mark.slow  # test_guidance.py resumes a recipe too.
def test_a_recipe_resumes_inside_any_stage(finished, tmp_path):
  second = Stage(
    "polish", {"objective": "dr_grpo", "objective.kl": 0.1, "optimizer.learning_rate": 1e-3}
  )

  def config(stop_at=None):
    reward = Hooked(lambda calls: calls == stop_at and signal.raise_signal(signal.SIGTERM))
    return tiny.config(
      steps=3,
      stages=[Stage("start", steps=2), second],
      reward=reward,
      data__eval=None,
      allow_edits=["reward"],
    )

  rl4reason.train(config(), tmp_path / "whole")
  rows = tiny.metrics(tmp_path / "whole")
  assert [row["stage"] for row in rows] == ["start"] * 2 + ["polish"] * 3
  assert [row["reward"] for row in rows[:2]] == [
    row["reward"] for row in tiny.metrics(finished)[:2]
  ]
  assert rows[2]["kl"] < 1e-9 < rows[3]["kl"] and rows[2]["learning_rate"] == 1e-3
  for _ in range(3):  # Each attempt finishes one step.
    with pytest.raises(Stopped):
      rl4reason.train(config(stop_at=ROWS), tmp_path / "parts")
  rl4reason.train(config(), tmp_path / "parts")
  assert tiny.metrics(tmp_path / "parts") == rows


@dataclasses.dataclass
class EveryOtherStep(rl4reason.Guide):
  """Its choice depends on its state, so a resume that lost the state would show."""

  calls: int = dataclasses.field(default=0, init=False)

  def propose(self, unguided, tokenizer, step):
    self.calls += 1
    prefix = tokenizer.encode(" " * (self.calls % 2))
    return [dataclasses.replace(p, prefixes=(prefix,) * len(p.prefixes)) for p in unguided]

  def get_state(self):
    return self.calls

  def set_state(self, state):
    self.calls = state


@pytest.mark.slow
def test_a_guides_state_is_saved(finished, tmp_path):
  for name, steps in (("whole", 2), ("parts", 1), ("parts", 2)):
    rl4reason.train(tiny.config(steps=steps, guide=EveryOtherStep()), tmp_path / name)
  assert (
    tiny.metrics(tmp_path / "parts")
    == tiny.metrics(tmp_path / "whole")
    != tiny.metrics(finished)[:2]
  )
