import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rl4reason
from rl4reason import Objective, OptimizerConfig, make_learner, make_optimizer
from rl4reason.learner.batch import make_batch
from rl4reason.learner.micro_batches import micro_batches
from rl4reason.models.weights import init_lora
from rl4reason.rollouts.groups import Group, Rollout, TokenSource
from tests import tiny

LIMIT, TEMPERATURE = 16, 0.7


def scored(groups, rewards, objective=None):
  return tiny.scored(groups, rewards, objective, max_new_tokens=LIMIT, temperature=TEMPERATURE)


def gradient(model, groups, rewards, objective=None, micro_batch_tokens=768):
  objective = objective or Objective()
  batch = scored(groups, rewards, objective)
  return tiny.gradient(model, batch, objective, micro_batch_tokens=micro_batch_tokens)


def start(model, objective=None, rate=1e-3):
  optimizer = make_optimizer(OptimizerConfig(rate))
  learner = make_learner(model, objective or Objective(), optimizer, micro_batch_tokens=768)
  return learner, learner.init(model)


def plain_advantages(rewards, kind="standardised"):
  if len(rewards) == 1:
    return rewards
  others = (rewards.sum() - rewards) / (len(rewards) - 1)
  centred = rewards - rewards.mean()
  standardised = centred / (np.sqrt((centred**2).sum() / (len(rewards) - 1)) + 1e-6)
  return {"standardised": standardised, "centred": centred, "leave_one_out": rewards - others}[kind]


def plain_gradient(model, groups, rewards, objective, reference=None, collection="params"):
  """The on-policy gradient written out, with every row a whole sequence of its own."""
  tokens, sampled = tiny.whole_sequences(groups)
  mask = sampled[:, 1:]
  advantage = []
  for group, reward in zip(groups, rewards, strict=True):
    hints = np.array([str(row.tokens[row.source == TokenSource.EXPERT]) for row in group.rollouts])
    for g, hint in enumerate(hints):
      among_peers = plain_advantages(reward[hints == hint], objective.advantage)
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


@pytest.mark.parametrize("name", ["dapo", "gspo", "cispo", *tiny.slow("dr_grpo", "rloo")])
def test_sharing_the_prompt_keeps_each_objectives_gradient(model, name):
  batch = tiny.ragged_groups(seed=1)
  found = gradient(model, *batch, Objective.named(name))
  tiny.assert_trees_close(found, plain_gradient(model, *batch, Objective.named(name)))


def dapo_loss(logprobs, old, advantage, mask):
  ratio = jnp.exp(logprobs - old)
  gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.28) * advantage)
  gain = jnp.where(advantage < 0, jnp.maximum(gain, 10 * advantage), gain)
  return -(gain * mask).sum() / mask.sum()


def gspo_loss(logprobs, old, advantage, mask):
  ratio = jnp.exp(((logprobs - old) * mask).sum(1, keepdims=True) / mask.sum(1, keepdims=True))
  return -jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - 3e-4, 1 + 4e-4) * advantage).mean()


def cispo_loss(logprobs, old, advantage, mask):
  weight = jax.lax.stop_gradient(jnp.minimum(jnp.exp(logprobs - old), 5))
  return -(weight * advantage * logprobs * mask).sum() / mask.sum()


@pytest.mark.parametrize("paper", [dapo_loss, gspo_loss, cispo_loss], ids=lambda x: x.__name__)
def test_off_policy_gradients_are_those_of_the_papers_formulas(model, paper):
  groups, rewards = tiny.ragged_groups(seed=2, count=2, rows=8)
  tokens, sampled = tiny.whole_sequences(groups)
  mask, objective = sampled[:, 1:], Objective.named(paper.__name__.removesuffix("_loss"))
  advantage = np.concatenate(list(map(plain_advantages, rewards)))[:, None]
  learner, state = start(model, objective)
  batch = learner.prepare(state, learner.make_batch(scored(groups, rewards, objective)))
  moved = jax.tree.map(lambda a, b: 0.7 * a + 0.3 * b, state.params, tiny.model(seed=1).variables)

  def logprobs(variables):
    return tiny.plain_logprobs(model.decoder, variables, tokens, TEMPERATURE)[0]

  old = logprobs(model.variables)
  wanted = jax.jit(jax.grad(lambda x: paper(logprobs(x), old, advantage, mask)))(moved)
  state = state.replace(params=moved)
  tiny.assert_trees_close(learner.grads(state, batch), wanted, 3e-4)
  assert 0 < learner.train_step(state, batch)[1]["clipped"] < 1


@pytest.mark.parametrize("tokens", [1, 256, *tiny.slow(1024)])
def test_micro_batch_size_keeps_the_gradient(model, tokens):
  batch = tiny.ragged_groups(count=12, rows=8)
  found = gradient(model, *batch, micro_batch_tokens=tokens)
  tiny.assert_trees_close(found, plain_gradient(model, *batch, Objective()))


def test_rows_that_sampled_the_same_tokens_each_keep_their_loss(model):
  answers = [5, 6, 7], [5, 6, 7], [5, 6], [5, 9, 7]
  rows = tuple(Rollout.given(tokens, TokenSource.POLICY) for tokens in answers)
  batch = (
    [Group(np.array([7, 8]), rows), Group(np.array([7, 8, 5]), rows)],
    [np.arange(4.0) ** 2] * 2,
  )
  found = gradient(model, *batch)
  tiny.assert_trees_close(found, plain_gradient(model, *batch, Objective()))


@pytest.mark.parametrize("shape", [*tiny.slow((8, 1, 1), (1, 8, 1), (1, 1, 8)), (2, 2, 2)])
def test_eight_devices_keep_the_gradient(expected, shape):
  found = gradient(tiny.model(tiny.mesh(*shape)), *tiny.ragged_groups())
  assert len(found["embedding"].sharding.device_set) == 8
  tiny.assert_trees_close(found, expected)


def test_rematerialisation_keeps_the_gradient(model, expected):
  found = gradient(model.with_decoder(remat=True), *tiny.ragged_groups())
  tiny.assert_trees_close(found, expected)


def test_kl_and_entropy_act_even_on_groups_of_equal_rewards(model):
  groups, rewards = tiny.ragged_groups()
  rewards[0] = np.ones(4)
  objective, reference = Objective(kl=0.3, entropy=0.2), tiny.model(seed=1)
  objective = dataclasses.replace(objective, kl_estimator="k3")
  near = jax.tree.map(lambda a, b: 0.8 * a + 0.2 * b, model.variables, reference.variables)
  learner, state = start(model, objective)
  found = learner.grads(
    state.replace(reference=near["params"]), learner.make_batch(scored(groups, rewards))
  )
  wanted = plain_gradient(model, groups, rewards, objective, model.with_variables(**near))
  tiny.assert_trees_close(found["params"], wanted)


def test_mismatch_weights_reach_the_gradient(model):
  batch, objective = tiny.ragged_groups(), Objective(mismatch="token")
  found = gradient(model, *batch, objective)
  tiny.assert_trees_close(found, plain_gradient(model, *batch, objective))


def test_lora_trains_only_its_adapters():
  model = tiny.model()
  lora = init_lora(model.decoder.arch, model.mesh, 2, jax.random.key(0))
  model = model.with_variables(lora=jax.tree.map(lambda x: x + 0.02, lora)).with_decoder(
    lora_scale=2.0
  )
  learner, state = start(model)
  batch = learner.make_batch(scored(*tiny.ragged_groups()))
  wanted = plain_gradient(model, *tiny.ragged_groups(), Objective(), collection="lora")
  tiny.assert_trees_close(learner.grads(state, batch), {"lora": wanted})
  state, _ = learner.train_step(state, batch)
  assert learner.model(state).variables["params"] is model.variables["params"]
  assert jax.tree.structure(state.opt_state.mu["lora"]) == jax.tree.structure(lora)


def test_groups_of_equal_rewards_are_skipped_but_still_counted_in_the_divisor():
  model, (groups, rewards) = tiny.model(), tiny.ragged_groups()
  rewards[1] = np.full(4, 0.3)
  learner, state = start(model)
  tiny.assert_trees_close(
    gradient(model, groups, rewards), plain_gradient(model, groups, rewards, Objective())
  )
  useful = sum(row.sampled.sum() for i in (0, 2) for row in groups[i].rollouts)
  state, metrics = learner.train_step(state, learner.make_batch(scored(groups, rewards)))
  assert metrics["trained_tokens"] == useful
  _, nothing = learner.train_step(state, learner.make_batch(scored(groups, [np.ones(4)] * 3)))
  assert (nothing["trained_tokens"], nothing["grad_norm"], nothing["skipped_updates"]) == (0, 0, 0)


def test_observations_are_read_but_not_trained_on(model):
  def turns(seen):
    policy = Rollout.given([5, 6], TokenSource.POLICY)
    row = policy.then(Rollout.given(seen, TokenSource.OBSERVATION)).then(policy)
    return [Group(np.array([7, 8]), (row, policy, policy, row))], [np.arange(4.0) ** 2]

  found = gradient(model, *turns([9, 10, 11]))
  tiny.assert_trees_close(found, plain_gradient(model, *turns([9, 10, 11]), Objective()))
  assert not np.allclose(found["head"], gradient(model, *turns([9, 10, 12]))["head"], atol=1e-5)


def test_truncated_rows_can_be_dropped():
  groups, rewards = tiny.ragged_groups(count=1)
  first, *rest = groups[0].rollouts
  groups = [Group(groups[0].prompt, (dataclasses.replace(first, finish="length"), *rest))]
  learner, state = start(tiny.model(), Objective(drop_truncated=True))
  _, metrics = learner.train_step(state, learner.make_batch(scored(groups, rewards)))
  assert metrics["trained_tokens"] == sum(row.sampled.sum() for row in rest)


def test_a_prompt_and_a_preamble_run_once(model):
  rows = tuple(Rollout.given([n], TokenSource.POLICY) for n in range(4))
  groups = [Group(np.array([1] * 100 + [n] * 5), rows) for n in range(2, 5)]
  batch = make_batch(scored(groups, [np.arange(4) ** 2.0] * 3), Objective())
  [(micro, _)] = micro_batches(model, batch, None, micro_batch_tokens=128)
  assert micro.packed.tokens.shape == (1, 128) and micro.packed.is_scored.sum() == 12


@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-5), ("bfloat16", 0.05)])
def test_the_trainer_scores_as_the_sampler_did_and_keeps_float32_state(model, dtype, bound):
  model = model.with_decoder(dtype=dtype)
  examples = [rl4reason.Example("5" * n, "") for n in (1, 4, 9)]
  sampling, key = rl4reason.SamplingConfig(LIMIT, TEMPERATURE, top_k=4), jax.random.key(0)
  prefixes = [[(), (), (7, 8), (7, 8)]] * 3
  groups = rl4reason.rollout(model, examples, n=4, key=key, sampling=sampling, prefixes=prefixes)
  learner, state = start(model, rate=1e-6)
  state, metrics = learner.train_step(state, learner.make_batch(groups, [[-1, 1, -1, 1]] * 3))
  assert metrics["logprob_gap"] < bound
  assert metrics["trained_tokens"] == sum(row.sampled.sum() for g in groups for row in g.rollouts)
  floats = jax.tree.leaves([state.params, state.opt_state.mu, state.opt_state.nu])
  assert all(x.dtype == "float32" for x in floats)
  # A step of 1e-6 would vanish in bfloat16.
  after, before = (x["params"]["layers"]["up"]["weight"] for x in (state.params, model.variables))
  assert np.median(np.abs(after - before)) == pytest.approx(1e-6, rel=0.1)


def test_later_updates_use_the_rollout_weights_as_the_old_policy(model):
  learner, _ = start(model, rate=0.02)
  batch, metrics = learner.make_batch(scored(*tiny.ragged_groups(count=4))), {}
  for name, changes in {"one": {}, "epochs": {"epochs": 2}, "halves": {"mini_batches": 2}}.items():
    state, metrics[name] = learner.train_epochs(learner.init(model), batch, **changes)
    assert state.step == state.opt_state.count == 1 + bool(changes)
  assert metrics["one"]["clipped"] == 0
  for name in ("epochs", "halves"):
    assert metrics[name]["clipped"] > 0.05
    assert metrics[name]["logprob_gap"] == pytest.approx(metrics["one"]["logprob_gap"], rel=1e-5)


def test_a_non_finite_update_is_skipped_and_counted(model):
  groups, rewards = tiny.ragged_groups()
  learner, state = start(model, Objective.named("dr_grpo"))
  usual, huge = (learner.make_batch(scored(groups, [x * k for x in rewards])) for k in (1, 1e36))
  state, _ = learner.train_step(state, usual)
  before = jax.tree.map(np.array, [state.params, state.opt_state])
  state, metrics = learner.train_step(state, huge)
  assert metrics["skipped_updates"] == 1
  jax.tree.map(np.testing.assert_array_equal, [state.params, state.opt_state], before)
  assert learner.train_step(state, usual)[1]["skipped_updates"] == 0


def test_the_entropy_bonus_is_a_token_mean_under_a_constant_divisor(model):
  groups, rewards = tiny.ragged_groups()
  equal = [0 * x for x in rewards]  # No advantage, so the bonus is the whole gradient.
  found = gradient(model, groups, equal, Objective.named("luffy", entropy=0.5))
  as_mean = Objective(normalisation="token", entropy=0.5)
  tiny.assert_trees_close(found, plain_gradient(model, groups, equal, as_mean))


def test_a_loss_of_ones_own_is_masked_and_normalised_and_sees_groups_with_no_advantage(model):
  def loss(x):
    # The division is by zero at padding, which must not reach the gradient.
    per_token = -x.advantages * x.logprobs - 0.2 * x.entropy * x.logprobs / x.logprobs
    return per_token, {"entropy": x.entropy}

  groups, rewards = tiny.ragged_groups()
  rewards[0] = np.ones(4)
  wanted = plain_gradient(model, groups, rewards, Objective(entropy=0.2))
  tiny.assert_trees_close(gradient(model, groups, rewards, Objective(loss=loss)), wanted, 1e-3)


def test_advantages_for_each_token_reach_their_own_tokens(model):
  groups, rewards = tiny.ragged_groups()
  rng, (tokens, sampled) = np.random.default_rng(0), tiny.whole_sequences(groups)
  by_token = [[rng.normal(size=row.sampled.sum()) for row in group.rollouts] for group in groups]
  padded = np.zeros(sampled.shape)
  padded[sampled] = np.concatenate([x for group in by_token for x in group])

  def plain(params):
    logprobs, _ = tiny.plain_logprobs(model.decoder, {"params": params}, tokens, TEMPERATURE)
    return -(padded[:, 1:] * logprobs).sum() / sampled.sum()

  learner, state = start(model, Objective(normalisation="token"))
  found = learner.grads(state, learner.make_batch(scored(groups, rewards), by_token))
  tiny.assert_trees_close(found["params"], jax.jit(jax.grad(plain))(model.variables["params"]))


def test_logprobs_are_those_of_whole_sequences_on_any_mesh(model):
  groups, rewards = tiny.ragged_groups()
  tokens, sampled = tiny.whole_sequences(groups)
  wanted, _ = tiny.plain_logprobs(model.decoder, model.variables, tokens, TEMPERATURE)
  sharded = tiny.model(tiny.mesh(2, 2, 2))
  found = rl4reason.logprobs(sharded, scored(groups, rewards), micro_batch_tokens=768)
  assert [len(x) for group in found for x in group] == sampled.sum(1).tolist()
  flat = np.concatenate([x for group in found for x in group])
  np.testing.assert_allclose(flat, wanted[sampled[:, 1:]], atol=1e-4)
  assert sharded.version == model.version != tiny.model(seed=1).version


def test_a_second_learner_with_equal_settings_traces_nothing(model):
  def step(rate):
    learner, state = start(model, rate=rate)
    batch = learner.make_batch(scored(*tiny.ragged_groups()))
    return learner.train_step(state, batch)[0].params

  first = step(1e-3)
  with jax.no_tracing():
    again = step(1e-3)
  jax.tree.map(np.testing.assert_array_equal, again, first)
  assert not np.allclose(step(2e-3)["params"]["head"], first["params"]["head"])


def test_a_new_learner_sees_a_change_in_what_a_users_loss_reads(model):
  scale = 1
  objective = Objective(loss=lambda x: -scale * x.advantages * x.logprobs)
  single = gradient(model, *tiny.ragged_groups(), objective)
  scale = 2
  double = gradient(model, *tiny.ragged_groups(), objective)
  tiny.assert_trees_close(double, jax.tree.map(lambda x: 2 * x, single))
