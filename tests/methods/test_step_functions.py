"""A user's step function is a method like any other."""

import dataclasses
import json
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rl4reason
from examples.greso import greso_step
from examples.high_entropy import high_entropy_step
from examples.replay import replay_step
from rl4reason.experiments.sweep import sweep
from rl4reason.runtime.errors import UserError
from tests import tiny

EXAMPLES = [replay_step, greso_step, high_entropy_step]


def plain_step(run, state):
  return run.learner.train_step(state, run.learner.make_batch(run.collect(state)))


def repeating(method, **changes):
  """A run with so few questions that they return by the second step, for a filter to act on."""
  few = rl4reason.Dataset("echo:train", limit=24)
  return tiny.config(method=method, checkpoint_every=2, data__train=few, **changes)


# The process kills itself in its fourth step, when the last checkpoint is that of the second.
KILLED = """
import importlib, os, sys, rl4reason
from rl4reason.training import logs
from tests.methods.test_step_functions import repeating

log = logs.RunLogger.step
logs.RunLogger.step = lambda *x: os.kill(os.getpid(), 9) if x[1]["step"] == 4 else log(*x)
step = getattr(importlib.import_module(sys.argv[1]), sys.argv[2])
rl4reason.train(repeating(step), sys.argv[3])
"""


@pytest.mark.parametrize("step", EXAMPLES)
def test_an_example_resumes_exactly_after_a_kill(step, tmp_path):
  config = repeating(step)
  rl4reason.train(config, whole := tmp_path / "whole")
  killed = tmp_path / "killed"
  command = [sys.executable, "-c", KILLED, step.__module__, step.__name__, killed]
  assert subprocess.run(command).returncode == -signal.SIGKILL
  assert len(tiny.metrics(killed)) == 3 and not (killed / "checkpoints/4").exists()
  rl4reason.train(config, killed)
  assert tiny.metrics(killed) == tiny.metrics(whole)
  assert len(list(rl4reason.read_rollouts(killed))) == len(list(rl4reason.read_rollouts(whole))) > 0


def test_the_examples_run_in_a_sweep_and_a_report_and_differ_from_grpo(tmp_path):
  runs = {x.__name__: repeating(x, steps=3) for x in EXAMPLES}
  sweep(runs | {"grpo": repeating("rl", steps=3)}, tmp_path)
  assert len({row["method"] for row in rl4reason.report([tmp_path])}) == 4
  assert len({tiny.metrics(x)[2]["grad_norm"] for x in tmp_path.iterdir() if x.is_dir()}) == 4


def test_the_plain_step_is_grpo_under_a_schedule_too(tmp_path):
  for name, method in {"ours": "rl", "own": plain_step}.items():
    config = tiny.config(method=method, steps=2, optimizer__warmup_steps=4)
    rl4reason.train(config, tmp_path / name)
  assert tiny.metrics(tmp_path / "own") == tiny.metrics(tmp_path / "ours")


def test_the_quantile_over_the_batch_gives_one_gradient_for_any_micro_batch(tmp_path):
  grads = []

  def step(run, state):
    update = run.update
    run.update = lambda state, x: grads.append(run.learner.grads(state, x)) or update(state, x)
    return high_entropy_step(run, state)

  for tokens in (128, 768):
    config = tiny.config(method=step, steps=1, micro_batch_tokens=tokens)
    rl4reason.train(config, tmp_path / str(tokens))
  tiny.assert_trees_close(*grads)


def test_dropped_examples_are_replaced_and_each_collect_is_counted(tmp_path):
  seen = []

  def step(run, state):
    first, second = (run.collect(state, keep=lambda x: x.answer == "7") for _ in range(2))
    seen.extend([*first, *second])
    return run.update(state, run.learner.make_batch([*first, *second]))

  rl4reason.train(tiny.config(method=step, steps=1), tmp_path)
  assert [x.group.example.answer for x in seen] == ["7"] * 32
  [row] = tiny.metrics(tmp_path)
  assert row["groups"] == 32
  assert row["generated_tokens"] == sum(y.sampled.sum() for x in seen for y in x.group.rollouts)


def test_memory_comes_back_as_it_was(tmp_path):
  values = {"a": (1, [None, True, "x"]), 2: float("inf"), (3, 4): np.float32(0.1), "": {}}
  arrays = [np.arange(6).reshape(2, 3), jnp.ones(2, "bfloat16"), np.zeros((0, 2), bool)]
  found = []

  def step(run, state):
    found.append(dict(run.memory))
    run.memory.update(values=values, arrays=arrays, key=jax.random.key(5))
    return state, {"one": jnp.ones(())}

  for steps in (1, 2):
    rl4reason.train(tiny.config(method=step, steps=steps, allow_edits=["method"]), tmp_path)
  assert found[0] == {} and repr(found[1]["values"]) == repr(values)
  assert repr(found[1]["arrays"]) == repr(arrays) and found[1]["key"] == jax.random.key(5)
  assert [row["one"] for row in tiny.metrics(tmp_path)] == [1, 1]


def remembering(value):
  return lambda run, state: (run.memory.update(kept=[value]) or state, {})


@pytest.mark.parametrize(
  ("step", "message"),
  [
    (lambda run, state: None, "must return a TrainState and a dict .* returned NoneType"),
    (lambda run, state: ({}, state), "returned dict, TrainState"),
    (lambda run, state: (state, plain_step(run, state)[1]), "the state from before its update"),
    (lambda run, state: (dataclasses.replace(state, opt_state=None), {}), "other names or shapes"),
    (lambda run, state: (state, {"x": np.ones(2)}), "metric x must be one number"),
    (lambda run, state: (state, {"step": 1}), "cannot name a metric 'step'"),
    (lambda run, state: 1 / 0, "step function raised ZeroDivisionError"),
    (lambda run, state: run.collect(state, keep=lambda x: False), "keep has dropped"),
    (remembering({1}), r"run.memory\['kept'\]\[0\] is a set, which cannot be saved"),
    (remembering(print), "cannot be saved"),
  ],
)
def test_a_mistake_is_named_at_the_first_step(step, message, tmp_path):
  with pytest.raises(UserError, match=message):
    rl4reason.train(tiny.config(method=step, data__eval=None), tmp_path)
  assert tiny.metrics(tmp_path) == []


def test_an_edited_step_function_is_noticed(tmp_path):
  for steps, step in enumerate([lambda _, x: (x, {"a": 1}), lambda _, x: (x, {"a": 2})], 1):
    config = tiny.config(method=step, steps=steps)
    if steps == 2:
      with pytest.raises(UserError, match="allow_edits=method"):
        rl4reason.train(config, tmp_path)
      config.allow_edits = ["method"]
    rl4reason.train(config, tmp_path)
  assert json.loads((tmp_path / "config.json").read_text())["edits"][0]["input"] == "method"
