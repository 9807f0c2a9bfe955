"""A run that cannot learn stops and says why, and a failed grade is never a wrong answer."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rl4reason
from rl4reason import Objective, UserError
from rl4reason.learner import objectives
from rl4reason.learner.batch import make_batch
from rl4reason.methods.evolution.rule import EvolutionConfig, standard_scores
from rl4reason.rewards.scoring import Grade, score_group
from tests import tiny

CALL = '<tool_call>{"name": "lookup", "arguments": {"x": 1}}</tool_call>'


def failing(every):
  count = itertools.count()
  return lambda example, response: Grade(0, "error") if next(count) % every == 0 else Grade(1)


@pytest.mark.parametrize("name", ["grpo", "ppo"])
def test_a_failed_grade_has_no_advantage_and_no_part_in_the_baseline(name):
  (group,), _ = tiny.ragged_groups(count=1)
  grades = iter([Grade(0, "error"), Grade(1), Grade(1), Grade(1)])
  scores = score_group(
    lambda *_: next(grades), rl4reason.Example("?"), [rl4reason.Response("")] * 4
  )
  scored = dataclasses.replace(tiny.scored([group], [scores.total])[0], scores=scores)
  rows = make_batch([scored], Objective.named(name)).sequences
  assert [bool(len(x.token_index)) for x in rows] == [False, *[name == "ppo"] * 3]


@pytest.mark.parametrize("method", ["rl", "es"])
def test_rare_failures_are_counted_and_common_ones_stop_the_run(tmp_path, caplog, method):
  changes = {"steps": 2, "method": method, "es__population": 4}
  results = rl4reason.train(tiny.config(reward=failing(16), **changes), tmp_path / "rare")
  rows = tiny.metrics(tmp_path / "rare")
  assert results["grader_errors"] == sum(row["grader_errors"] for row in rows) > 0
  assert {row["accuracy"] for row in rows} == {1} and results["accuracy_after"] == 1
  assert not any(row.get("grad_norm") or row.get("fitness_std") for row in rows)
  assert "The grader failed on" in caplog.text
  with pytest.raises(UserError, match="The grader failed on"):
    rl4reason.train(tiny.config(reward=failing(2), data__eval=None, **changes), tmp_path / "common")


def with_tool(error):
  calls = itertools.count()

  def lookup(x: int) -> str:
    """Looks it up."""
    if next(calls) % 4:
      raise error("it went wrong")
    return "1"

  config = tiny.config(steps=6, data__eval=None, sampling__max_new_tokens=8, prompts_per_step=8)
  config.model.scratch.phrases, config.prompt.tools = [CALL], [lookup]
  return config


def test_a_tool_that_is_down_stops_the_run_and_bad_arguments_do_not(tmp_path, caplog):
  with pytest.raises(UserError, match=r"A tool broke down .* ConnectionError: it went wrong"):
    rl4reason.train(with_tool(ConnectionError), tmp_path / "down")
  results = rl4reason.train(with_tool(ValueError), tmp_path / "refusing")
  assert results["tool_calls"] > results["tool_errors"] > results["tool_failures"] == 0
  assert "tool calls gave an error" in caplog.text


def test_a_tool_that_works_on_the_environment_is_refused(model):
  class Counter(rl4reason.Environment):
    def increment(self) -> int:
      return 1

  environment = Counter()

  def wrapped() -> int:
    return environment.increment()

  for tool in (environment.increment, wrapped):
    options = {"prompt": rl4reason.PromptConfig(tools=[tool]), "environment": environment}
    with pytest.raises(UserError, match="works on an environment"):
      rl4reason.rollout(model, [rl4reason.Example("1")], n=1, key=jax.random.key(0), **options)


def test_dropping_every_response_stops_the_run(tmp_path):
  config = tiny.config(steps=9, objective__drop_truncated=True, sampling__max_new_tokens=1)
  config.sampling.ignore_stop_tokens, config.data.eval = True, None
  with pytest.raises(UserError, match=r"For 5 step.*drop_truncated has left no token"):
    rl4reason.train(config, tmp_path)


@pytest.mark.parametrize(("factor", "at"), [(np.inf, 4), (1e25, 4), (np.inf, 11)])
def test_a_diverged_run_fails_and_keeps_its_good_checkpoints(tmp_path, factor, at):
  def blows_up(rate):
    once = optax.scale_by_schedule(lambda n: jnp.where(n == at, factor, 1.0))
    return optax.chain(optax.adam(rate), once)

  config = tiny.config(steps=12, checkpoint_every=1, optimizer__transform=blows_up, data__eval=None)
  with pytest.raises(UserError, match=f"has diverged .* checkpoint of step {at} is kept"):
    rl4reason.train(config, tmp_path)
  assert {x.name for x in (tmp_path / "checkpoints").iterdir()} == {str(at - 1), str(at)}
  assert rl4reason.load_model(tmp_path) and not (tmp_path / "results.json").exists()


def test_a_run_without_any_finite_gradient_fails(tmp_path):
  config = tiny.config(steps=9, objective="dr_grpo", reward=lambda _, x: 1e37 * x.tokens[0])
  with pytest.raises(UserError, match="5 steps in a row had no finite gradient"):
    rl4reason.train(config, tmp_path)


def test_huge_rewards_have_the_usual_advantages():
  huge = np.array([1e200, 0.0])
  assert objectives.advantages(huge, "standardised") == pytest.approx([0.5**0.5, -(0.5**0.5)])
  assert standard_scores(huge, EvolutionConfig(2)) == pytest.approx([1, -1])


def top_fifth(x, axis):
  entropy = jnp.where(x.mask, jax.lax.stop_gradient(x.entropy), jnp.nan)
  return (
    -x.advantages * x.logprobs * (entropy >= jnp.nanquantile(entropy, 0.8, axis, keepdims=True))
  )


@pytest.mark.parametrize(
  "loss",
  [
    lambda x: top_fifth(x, None),
    lambda x: -(x.advantages - x.advantages.sum() / x.mask.sum()) * x.logprobs,
    lambda x: -x.advantages * x.logprobs.mean(-1, keepdims=True),
    lambda x: x.logprobs + (mean := x.entropy.mean()) - jax.lax.stop_gradient(mean),
  ],
  ids=["quantile", "baseline", "padding", "gradient alone"],
)
def test_a_loss_that_depends_on_the_micro_batch_is_refused(loss):
  Objective(loss=lambda x: top_fifth(x, -1)).check()
  with pytest.raises(UserError, match="one micro-batch at a time"):
    Objective(loss=loss).check()


def test_a_stale_batch_shows_its_gap_and_gets_its_mismatch_weights(model):
  examples, sampling = [rl4reason.Example("5")] * 2, rl4reason.SamplingConfig(4)
  groups = rl4reason.rollout(
    tiny.model(seed=1), examples, n=4, key=jax.random.key(0), sampling=sampling
  )
  norms = []
  for cap in (None, 2.0, 0.001):
    objective = Objective(mismatch="token", mismatch_cap=cap) if cap else Objective()
    learner = rl4reason.make_learner(model, objective, optax.sgd(0), micro_batch_tokens=768)
    state = learner.init(model)
    batch = learner.prepare(state, learner.make_batch(groups, [[1, -1, 1, -1]] * 2))
    metrics = learner.train_step(state, batch)[1]
    assert metrics["logprob_gap"] > 0.3 and (metrics["clipped"] == 0) == bool(cap)
    norms.append(metrics["grad_norm"])
  assert norms[2] < 0.01 * norms[1]
