"""What holds for every guide, and for SFT, on the shared loop."""

import dataclasses
import logging

import jax
import numpy as np
import pytest

import rl4reason
from rl4reason import AdaBack, Bread, Example, Guide, Luffy, ReverseCurriculum, Stage, UserError
from rl4reason.learner.batch import make_batch
from rl4reason.rollouts.groups import Group, Rollout, TokenSource
from rl4reason.training.config import stage_configs
from rl4reason.training.datasets import Problems
from tests import tiny

EXAMPLES = [Example(str(n), "9", "1 2 3 4 9") for n in range(4)]
NAMES = ["luffy", "r3", "adaback", "bread"]


def odd(example, response):
  return len(response.tokens) % 2 + response.tokens[-1] % 2


def collect(model, examples=EXAMPLES, **changes):
  config = tiny.config(**{"prompts_per_step": 4, "samples_per_prompt": 4, "reward": odd} | changes)
  (config,) = stage_configs(config).values()
  return tiny.collect(model, config, rl4reason.ExampleStream(examples)), config


def gradient(model, **changes):
  collected, config = collect(model, objective="luffy", **changes)
  return tiny.gradient(model, collected, config.objective, imitation=config.guide.imitation())


@pytest.fixture(scope="module")
def unguided(model):
  return gradient(model)


@pytest.mark.parametrize(
  "guide",
  # BREAD is off by itself, as every group here has a success.
  [Luffy(expert_rows=0), ReverseCurriculum(starts=1), AdaBack(max_revealed=0.0), Bread()],
  ids=NAMES,
)
def test_with_guidance_off_the_gradient_is_the_objectives(model, unguided, guide):
  tiny.assert_trees_close(gradient(model, guide=guide), unguided, 1e-6)


@pytest.mark.parametrize("name", NAMES)
def test_an_example_with_no_trace_gets_plain_rl_and_is_counted(model, name):
  examples = [*EXAMPLES[:3], Example("7", "9")]
  collected, _ = collect(model, examples, guide=name, reward=lambda example, response: 0)
  (bare,) = [o for o in collected.kept if o.proposal.index == 3]
  assert all(row.sampled.all() for row in bare.group.rollouts)
  assert collected.metrics["no_trace"] == 1


def test_nothing_is_generated_for_the_expert_and_its_reward_is_kept_apart(model):
  def whole_trace(example, response):
    return response.text == example.solution

  collected, _ = collect(model, guide="luffy", reward=whole_trace)
  rows = [row for o in collected.kept for row in o.group.rollouts[1:]]
  expected = {"reward": 0, "reward_unaided": 0, "reward_expert": 1, "revealed": 0.25}
  expected |= {"generated_tokens": sum(len(row.tokens) for row in rows), "trace_tokens": 40}
  assert {name: collected.metrics[name] for name in expected} == expected
  assert "reward_guided" not in collected.metrics


def test_bread_reports_the_groups_that_it_replaced_and_the_traces_that_it_used(model):
  def reward(example, response):
    return example.question == "0" or response.text.startswith("1 2")

  by_words, _ = collect(model, guide=Bread(placement="answer"), reward=reward)
  assert by_words.metrics["trace_tokens_used"] == 3 * len("1 2") / 40
  collected, _ = collect(model, guide=Bread(episodes=1, placement="answer"), reward=reward)
  expected = {"reward_unaided": 0.25, "reward_guided": 1, "traces_used": 0.75}
  expected |= {"trace_tokens_used": 3 * 8 / 40, "guide/too_easy": 3}
  assert {name: collected.metrics[name] for name in expected} == expected


def test_rows_with_different_prefixes_have_different_baselines():
  rows = [Rollout.given(x).then(Rollout.given([9], TokenSource.POLICY)) for x in ([], [5], [], [5])]
  scored = tiny.scored([Group(np.array([1]), tuple(rows))], [[0.0, 10, 2, 14]])
  found = make_batch(scored, rl4reason.Objective.named("dr_grpo")).sequences
  assert [row.advantages.tolist() for row in found] == [[-1], [-2], [1], [2]]


def test_sft_is_the_mean_log_likelihood_at_temperature_one(model):
  examples = [Example(str(n), "", "1 2 3 4"[: 2 * n + 1]) for n in range(4)]
  collected, config = collect(model, examples, method="sft", sampling__temperature=0.5)
  groups = [outcome.group for outcome in collected.kept]
  tokens, _ = tiny.whole_sequences(groups)
  mask = np.array([[3 <= t < 3 + len(g.rollouts[0].tokens) for t in range(47)] for g in groups])
  assert mask.sum() == 2 + 4 + 6 + 8 and collected.metrics["generated_tokens"] == 0

  def plain(params):
    return -tiny.plain_logprobs(model.decoder, {"params": params}, tokens)[0][mask].mean()

  found = tiny.gradient(model, collected, config.objective, imitation=config.guide.imitation())
  tiny.assert_trees_close(found, jax.jit(jax.grad(plain))(model.variables["params"]))


@pytest.mark.parametrize(("method", "kept"), [("rl", 3), ("sft", 1)])
def test_missing_and_overlong_traces_are_reported(model, caplog, method, kept):
  examples = [Example("1", "9", "9"), Example("2", "9"), Example("3", "9", "1 2 3 9")]
  guide = Luffy() if method == "rl" else Guide()
  config = tiny.config(method=method, guide=guide, data__train=examples, data__max_trace_tokens=5)
  stages = stage_configs(config)
  with caplog.at_level(logging.WARNING):
    found = Problems.read(config, stages).usable(config, stages, model).train[""]
  assert [example.solution for example in found] == ["9", None, None][:kept]
  assert "2 of 3 examples have no worked solution" in caplog.text


@pytest.mark.parametrize(
  ("changes", "message"),
  [
    ({"guide": "lufy"}, "Did you mean 'luffy'"),
    ({"guide": "luffy", "objective": "ppo"}, "cannot use a critic"),
    ({"guide": "luffy", "guide__expert_rows": "8"}, "below samples_per_prompt"),
    ({"guide": "bread", "samples_per_prompt": 1}, "2 or more"),
    ({"guide": "adaback", "guide__max_revealed": "2"}, "guide.max_revealed must be .* 0 to 1"),
    ({"guide": "adaback", "guide__intervals": "2"}, "no key 'guide.intervals'"),
    ({"guide": "r3", "method": "sft"}, "no use for a guide"),
    ({"guide": "r3", "data__train": [Example("1", "1")]}, "1 of 1 examples have no worked"),
    ({"data__use_system_message": True}, "same system message in every row"),
  ],
)
def test_a_combination_with_no_meaning_is_refused(tmp_path, changes, message):
  with pytest.raises(UserError, match=message):
    rl4reason.train(tiny.config(**changes), tmp_path)


def tiny_method(name, **changes):
  config = rl4reason.load_config(f"{name}_tiny")
  config = dataclasses.replace(config, **changes)
  config.mesh.fsdp, config.logging.tensorboard = 1, False
  return config


@pytest.mark.parametrize("name", ["adaback", *tiny.slow("luffy", "r3", "bread")])
def test_a_recipe_resumes_in_sft_and_with_the_guides_state(tmp_path, name):
  def train(folder, steps, budget=None):
    config = tiny.config(steps=steps, max_generated_tokens=budget, evaluation__problems=None)
    method = tiny_method(name)
    config.guide, config.objective, config.data.eval = method.guide, method.objective, None
    config.data.train = rl4reason.Dataset("echo:train", limit=24)
    config.stages = [Stage("sft", {"method": "sft"}, steps=2), Stage("rl")]
    return rl4reason.train(config, tmp_path / folder)

  train("whole", 4)
  assert train("parts", 4, budget=1)["steps"] == 3
  train("parts", 4)
  rows = tiny.metrics(tmp_path / "parts")
  assert rows == tiny.metrics(tmp_path / "whole")
  assert ["reward" in row for row in rows] == [False] * 2 + [True] * 4
  assert rows[-1]["traces_used"] > 0


@pytest.mark.parametrize("name", ["sft", *NAMES])
def test_each_method_learns(tmp_path, name):
  results = rl4reason.train(tiny_method(name), tmp_path)
  assert results["accuracy_after"] > results["accuracy_before"] + 0.3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sft", *NAMES])
def test_each_method_gives_the_same_run_on_eight_devices_with_lora(tmp_path, name):
  for folder, size in [("one", 1), ("eight", 2)]:
    config = tiny_method(name, steps=2)
    config.model.lora_rank, config.data.eval = 2, None
    config.mesh.data = config.mesh.fsdp = config.mesh.tensor = size
    rl4reason.train(config, tmp_path / folder)
  for one, eight in zip(*map(tiny.metrics, (tmp_path / "one", tmp_path / "eight")), strict=True):
    one, eight = tiny.without_scheduling(one), tiny.without_scheduling(eight)
    assert one["grad_norm"] > 0 and eight == pytest.approx(one, rel=1e-3, abs=1e-5)
