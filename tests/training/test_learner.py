import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rl4reason import Objective
from rl4reason.models.weights import init_lora
from rl4reason.rollouts.groups import Group, Rollout, TokenSource
from rl4reason.sampling.sampler import sample
from rl4reason.training import objectives
from rl4reason.training.learner import Learner
from tests import tiny

LIMIT, TEMPERATURE = 16, 0.7


def config(**changes):
  base = {"prompts_per_step": 3, "samples_per_prompt": 4, "sampling__max_new_tokens": LIMIT}
  return tiny.config(**base | {"sampling__temperature": TEMPERATURE} | changes)


def plain_gradient(model, groups, rewards, objective, reference=None, collection="params"):
  """The on-policy gradient written out, with every row a whole sequence of its own."""
  tokens, sampled = tiny.whole_sequences(groups)
  mask = sampled[:, 1:]
  advantage = []
  for group, reward in zip(groups, rewards, strict=True):
    hints = np.array([str(row.tokens[row.source == TokenSource.EXPERT]) for row in group.rollouts])
    for g, hint in enumerate(hints):
      among_peers = objectives.advantages(reward[hints == hint], objective.advantage)
      advantage.append([among_peers[np.sum(hints[:g] == hint)]])
  divisor = {
    "sequence": len(mask) * mask.sum(1, keepdims=True),
    "token": mask.sum(),
    "constant": len(mask) * LIMIT,
    "sum": len(mask),
  }[objective.normalisation]

  def loss(weights):
    variables = model.variables | {collection: weights}
    logprobs, entropy = tiny.plain_logprobs(model.decoder, variables, tokens, TEMPERATURE)
    per_token = -np.array(advantage) * logprobs - objective.entropy * entropy
    if reference:
      d = tiny.plain_logprobs(model.decoder, reference.variables, tokens, TEMPERATURE)[0] - logprobs
      per_token += objective.kl * (jnp.exp(d) - d - 1)
    if objective.mismatch == "token":  # The made-up rollouts claim a sampling probability of 1.
      per_token *= jax.lax.stop_gradient(jnp.exp(logprobs))
    return (per_token * mask / divisor).sum()

  return jax.jit(jax.grad(loss))(model.variables[collection])


@pytest.fixture(scope="module")
def expected(model):
  return plain_gradient(model, *tiny.ragged_groups(), Objective())


@pytest.mark.parametrize("name", ["dapo", "gspo", *tiny.slow("dr_grpo", "rloo")])
def test_sharing_the_prompt_keeps_each_objectives_gradient(model, name):
  batch = tiny.ragged_groups(seed=1)
  found = Learner(model, config(objective=name)).gradient(*batch)
  tiny.assert_trees_close(found, plain_gradient(model, *batch, Objective.named(name)))


@pytest.mark.parametrize("tokens", [1, 256, *tiny.slow(1024)])
def test_micro_batch_size_keeps_the_gradient(model, tokens):
  batch = tiny.ragged_groups(count=12, rows=8)
  settings = config(prompts_per_step=12, samples_per_prompt=8, micro_batch_tokens=tokens)
  found = Learner(model, settings).gradient(*batch)
  tiny.assert_trees_close(found, plain_gradient(model, *batch, Objective()))


def test_rows_that_sampled_the_same_tokens_each_keep_their_loss(model):
  answers = [5, 6, 7], [5, 6, 7], [5, 6], [5, 9, 7]
  rows = tuple(Rollout.given(tokens, TokenSource.POLICY) for tokens in answers)
  batch = (
    [Group(np.array([7, 8]), rows), Group(np.array([7, 8, 5]), rows)],
    [np.arange(4.0) ** 2] * 2,
  )
  found = Learner(model, config()).gradient(*batch)
  tiny.assert_trees_close(found, plain_gradient(model, *batch, Objective()))


@pytest.mark.parametrize("shape", [*tiny.slow((8, 1, 1), (1, 8, 1), (1, 1, 8)), (2, 2, 2)])
def test_eight_devices_keep_the_gradient(expected, shape):
  found = Learner(tiny.model(tiny.mesh(*shape)), config()).gradient(*tiny.ragged_groups())
  assert len(found["embedding"].sharding.device_set) == 8
  tiny.assert_trees_close(found, expected)


def test_rematerialisation_keeps_the_gradient(model, expected):
  found = Learner(model.with_decoder(remat=True), config()).gradient(*tiny.ragged_groups())
  tiny.assert_trees_close(found, expected)


def test_kl_and_entropy_act_even_on_groups_of_equal_rewards(model):
  groups, rewards = tiny.ragged_groups()
  rewards[0] = np.ones(4)
  objective, reference = Objective(kl=0.3, entropy=0.2), tiny.model(seed=1)
  objective = dataclasses.replace(objective, kl_estimator="k3")
  near = jax.tree.map(lambda a, b: 0.8 * a + 0.2 * b, model.variables, reference.variables)
  learner = Learner(model, config(objective=objective))
  learner.state["reference"] = near["params"]
  wanted = plain_gradient(model, groups, rewards, objective, model.with_variables(**near))
  tiny.assert_trees_close(learner.gradient(groups, rewards), wanted)


def test_mismatch_weights_reach_the_gradient(model):
  batch, objective = tiny.ragged_groups(), Objective(mismatch="token")
  found = Learner(model, config(objective=objective)).gradient(*batch)
  tiny.assert_trees_close(found, plain_gradient(model, *batch, objective))


def test_lora_trains_only_its_adapters():
  model = tiny.model()
  lora = init_lora(model.decoder.arch, model.mesh, 2, jax.random.key(0))
  model = model.with_variables(lora=jax.tree.map(lambda x: x + 0.02, lora)).with_decoder(
    lora_scale=2.0
  )
  batch, learner = tiny.ragged_groups(), Learner(model, config())
  wanted = plain_gradient(model, *batch, Objective(), collection="lora")
  tiny.assert_trees_close(learner.gradient(*batch), wanted)
  learner.update(*batch, 1e-2)
  assert learner.model.variables["params"] is model.variables["params"]
  assert jax.tree.structure(learner.state["optimizer"].mu["lora"]) == jax.tree.structure(lora)


def test_groups_of_equal_rewards_are_skipped_but_still_counted_in_the_divisor():
  model, (groups, rewards) = tiny.model(), tiny.ragged_groups()
  rewards[1] = np.full(4, 0.3)
  learner = Learner(model, config())
  tiny.assert_trees_close(
    learner.gradient(groups, rewards), plain_gradient(model, groups, rewards, Objective())
  )
  useful = sum(row.sampled.sum() for i in (0, 2) for row in groups[i].rollouts)
  assert learner.update(groups, rewards, 1e-3)["trained_tokens"] == useful
  nothing = learner.update(groups, [np.ones(4)] * 3, 1e-3)
  assert (nothing["trained_tokens"], nothing["grad_norm"], nothing["skipped_updates"]) == (0, 0, 0)


def test_observations_are_read_but_not_trained_on(model):
  def turns(seen):
    policy = Rollout.given([5, 6], TokenSource.POLICY)
    row = policy.then(Rollout.given(seen, TokenSource.OBSERVATION)).then(policy)
    return [Group(np.array([7, 8]), (row, policy, policy, row))], [np.arange(4.0) ** 2]

  learner = Learner(model, config())
  found = learner.gradient(*turns([9, 10, 11]))
  tiny.assert_trees_close(found, plain_gradient(model, *turns([9, 10, 11]), Objective()))
  assert not np.allclose(found["head"], learner.gradient(*turns([9, 10, 12]))["head"], atol=1e-5)


def test_truncated_rows_can_be_dropped():
  groups, rewards = tiny.ragged_groups(count=1)
  first, *rest = groups[0].rollouts
  groups = [Group(groups[0].prompt, (dataclasses.replace(first, finish="length"), *rest))]
  metrics = Learner(tiny.model(), config(objective__drop_truncated=True)).update(
    groups, rewards, 0.0
  )
  assert metrics["trained_tokens"] == sum(row.sampled.sum() for row in rest)


def test_a_prompt_and_a_preamble_run_once(model):
  def micro(prompts):
    rows = tuple(Rollout.given([n], TokenSource.POLICY) for n in range(4))
    groups = [Group(np.array([1] * 100 + [n] * 5), rows) for n in range(2, 2 + prompts)]
    learner = Learner(model, config(micro_batch_tokens=128))
    [[(micro, _)]] = learner._prepare([(groups, [np.arange(4) ** 2.0] * prompts)])
    return micro

  assert micro(3).tokens.shape == (1, 128) and micro(3).trained.sum() == 12


@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-5), ("bfloat16", 0.05)])
def test_the_trainer_scores_as_the_sampler_did_and_keeps_float32_state(dtype, bound):
  model, settings = tiny.model().with_decoder(dtype=dtype), config(sampling__top_k=4)
  starts = [Group.start([5] * n, [(), (), (7, 8), (7, 8)]) for n in (1, 4, 9)]
  groups = sample(model, starts, settings.sampling, jax.random.key(0)).groups
  before, learner = jax.device_get(model.variables["params"]), Learner(model, settings)
  dtypes = jax.tree.map(lambda x: x.dtype, learner.state)
  metrics = learner.update(groups, [np.array([0.0, 1, 0, 1])] * 3, 1e-6)
  assert metrics["logprob_gap"] < bound
  assert metrics["trained_tokens"] == sum(row.sampled.sum() for g in groups for row in g.rollouts)
  assert jax.tree.map(lambda x: x.dtype, learner.state) == dtypes
  # A step of 1e-6 would vanish in bfloat16.
  moved = np.abs(
    learner.state["weights"]["layers"]["up"]["weight"] - before["layers"]["up"]["weight"]
  )
  assert np.median(moved) == pytest.approx(1e-6, rel=0.1)


def test_later_updates_use_the_rollout_weights_as_the_old_policy():
  groups, rewards = tiny.ragged_groups(count=4)
  metrics = {}
  for name, changes in {"one": {}, "epochs": {"epochs": 2}, "halves": {"mini_batches": 2}}.items():
    learner = Learner(tiny.model(), config(prompts_per_step=4, **changes))
    metrics[name] = learner.update(groups, rewards, 0.02) | {
      "updates": learner.state["optimizer"].count
    }
  assert [m["updates"] for m in metrics.values()] == [1, 2, 2]
  assert metrics["one"]["clipped"] == 0
  for name in ("epochs", "halves"):
    assert metrics[name]["clipped"] > 0.05
    assert metrics[name]["logprob_gap"] == pytest.approx(metrics["one"]["logprob_gap"], rel=1e-5)


def test_a_non_finite_update_is_skipped_and_counted():
  groups, rewards = tiny.ragged_groups()
  learner = Learner(tiny.model(), config(objective="dr_grpo"))
  learner.update(groups, rewards, 1e-3)
  before = jax.tree.map(np.array, learner.state)
  assert learner.update(groups, [r * 1e36 for r in rewards], 1e-3)["skipped_updates"] == 1
  jax.tree.map(np.testing.assert_array_equal, learner.state, before)
  assert learner.update(groups, rewards, 1e-3)["skipped_updates"] == 0


def test_the_entropy_bonus_is_a_token_mean_under_a_constant_divisor(model):
  groups, rewards = tiny.ragged_groups()
  equal = [0 * x for x in rewards]  # No advantage, so the bonus is the whole gradient.
  found = Learner(model, config(objective="luffy", objective__entropy=0.5)).gradient(groups, equal)
  as_mean = Objective(normalisation="token", entropy=0.5)
  tiny.assert_trees_close(found, plain_gradient(model, groups, equal, as_mean))
