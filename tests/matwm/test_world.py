import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rl4reason.matwm import update
from rl4reason.matwm.agents import Agents
from rl4reason.matwm.envs.interface import Spec
from rl4reason.matwm.imagination import ImaginedRollout, method_of
from rl4reason.matwm.networks import causal_within
from rl4reason.matwm.replay import Replay, Steps
from rl4reason.matwm.update import TeamState
from rl4reason.matwm.world import statistics_of
from tests import teams

SPEC, KEY = Spec(("a", "b", "c"), (5,), (4, 4, 4)), jax.random.key(0)
WHO = np.arange(3)


def made(**changes):
  """With random weights everywhere, since some outputs start at zero."""
  agents, rng = Agents(teams.config(world__layers=2, **changes), SPEC), np.random.default_rng(0)
  shapes = jax.eval_shape(agents.init, KEY)
  weights = jax.tree.map(lambda x: rng.normal(0, 0.4, x.shape).astype("f"), shapes)
  weights["world"]["statistics"]["spread"][:] = 1
  return agents, weights


@pytest.fixture(scope="module")
def team():
  return made()


def windows(seed=0):
  """Each agent's 8 steps, of which the first 3 are another episode's."""
  rng = np.random.default_rng(seed)
  seen, actions = rng.normal(size=(8, 3, 5)).astype("f"), rng.integers(4, size=(8, 3))
  steps = Steps.zeros(SPEC, 8).replace(observations=seen, actions=actions)
  return Replay(steps.replace(episodes=np.arange(8) > 2), 8).windows(0 * WHO, WHO, 8)


def whole(world, latents, batch):
  """h and the teammates' chances at every step, with no cache."""
  sees = causal_within(batch.episodes)
  hidden, _ = world.dynamics(world._mixed(latents, batch.actions, batch.agents[:, None]), sees)
  guesses = jax.nn.softmax(world._by_teammate(world.teammates(latents, sees)[0]))
  return hidden, guesses.reshape(*hidden.shape[:2], -1)


@pytest.mark.parametrize("start", [3, 5])
def test_the_cache_gives_the_states_of_a_whole_pass_over_the_episode_alone(team, start):
  (agents, weights), batch = team, windows()
  call = functools.partial(method_of, agents.world, weights["world"])
  latents = np.random.default_rng(0).normal(size=(3, 8, 32)).astype("f")

  @jax.jit
  def stepwise():
    past, states = slice(start - 3, start), []
    memory = call(
      "recall", latents[:, past], batch.actions[:, past], WHO, batch.episodes[:, past], 3
    )
    for t in range(start, start + 3):
      memory, state = call("perceive", memory, latents[:, t])
      memory = call("advance", memory, latents[:, t], batch.actions[:, t], WHO)
      states.append(state)
    return jnp.stack(states, 1)

  alone = batch.replace(actions=batch.actions[:, 3:], episodes=batch.episodes[:, 3:])
  hidden, guesses = jax.jit(lambda: call(whole, latents[:, 3:], alone))()
  earlier = np.concatenate([0 * hidden[:, :1], hidden[:, :-1]], 1)
  expected = np.concatenate([latents[:, 3:], earlier, guesses], -1)[:, start - 3 : start]
  np.testing.assert_allclose(stepwise(), expected, atol=2e-4)


def test_each_loss_reaches_only_its_own_networks(team):
  (agents, weights), batch = team, windows()

  def terms(params):
    return method_of(agents.world, weights["world"] | {"params": params}, "losses", batch, KEY)

  @jax.jit
  def slopes(params):
    (total, found), pull = jax.vjp(terms, params)
    names = ("teammates", "dynamics", "representation")
    return total, found, {n: pull((0.0, {k: float(k == n) for k in found}))[0] for n in names}

  total, found, by_term = jax.device_get(slopes(weights["world"]["params"]))
  reached = {
    term: {name for name, part in grads.items() if any(x.any() for x in jax.tree.leaves(part))}
    for term, grads in by_term.items()
  }
  assert reached["teammates"] == {"teammates", "teammate_head"}
  assert reached["representation"] == {"encoder"}
  assert reached["dynamics"] == {"encoder", "dynamics", "prior_head"}
  plain = found["reward"] + found["continuation"] + found["teammates"] + 5 * found["reconstruction"]
  assert total == pytest.approx(
    plain + 0.5 * (found["legal"] + found["dynamics"]) + 0.1 * found["representation"], rel=1e-5
  )


def test_no_latent_is_predicted_across_the_end_of_an_episode(team):
  (agents, weights), batch = team, windows()
  batch = batch.replace(episodes=np.tile(np.arange(8) == 7, (3, 1)))
  losses = jax.jit(lambda x: method_of(agents.world, weights["world"], "losses", x, KEY)[1])
  before = losses(batch)
  after = losses(batch.replace(observations=batch.observations.at[:, 7].add(3)))
  assert after["dynamics"] == before["dynamics"] > 1
  assert after["reconstruction"] != before["reconstruction"]


@pytest.mark.parametrize(("scaled", "places"), [(True, [1, 5, 11]), (False, [1, 1, 3])])
def test_action_scaling_is_an_offset(scaled, places):
  agents, weights = made(world__action_scaling=scaled)
  inputs = np.zeros((3, 0)), np.array([1, 1, 3]), WHO
  codes = method_of(agents.world, weights["world"], "_mixed", *inputs)
  assert codes.shape == (3, 12 if scaled else 4) and codes.argmax(-1).tolist() == places


def test_standardizing_evens_out_features_but_spares_one_that_never_varies():
  agents, weights = made(world__standardise=True)
  seen = np.random.default_rng(0).normal(50, [20, 30, 30, 40, 0], (400, 5)).astype("f")
  weights["world"]["statistics"] = statistics_of(seen, SPEC, agents.config.world)
  scaled = method_of(agents.world, weights["world"], "scaled", seen)
  np.testing.assert_allclose([scaled.mean(0), scaled.std(0)], [[0] * 5, [1] * 4 + [0]], atol=1e-3)
  assert method_of(agents.world, weights["world"], "scaled", seen[0] + 1)[-1] < 0.1


def test_without_the_teammate_predictor_the_actor_sees_less(team):
  (_, full), (_, ablated) = team, made(world__teammate_predictor=False)
  assert "teammates" not in ablated["world"]["params"]
  sizes = [x["agents"]["actor"]["VmapMLP_0"]["Linear_0"]["weight"].shape for x in (full, ablated)]
  assert sizes == [(3, 32, 32 + 32 + 2 * 4), (3, 32, 32 + 32)]


def test_an_agent_acts_legally_on_its_own_stream_alone(team):
  (agents, weights), rng = team, np.random.default_rng(0)
  seen, legal = rng.normal(size=(2, 40, 3, 5)).astype("f"), rng.random((40, 3, 4)) < 0.7
  seen[1, :, 0], legal[..., 0] = seen[0, :, 0], True

  def turn(past, view):
    return agents.choose(weights, past, False, *view, None)

  played = jax.jit(jax.vmap(lambda x: jax.lax.scan(turn, agents.no_past(), (x, legal))[1]))(seen)
  assert (played[0, :, 0] == played[1, :, 0]).all() and (played[0] != played[1]).any()
  assert np.take_along_axis(legal, np.asarray(played[0])[..., None], -1).all()


@pytest.mark.parametrize("critic", ["two_hot", "squared"])
def test_the_actors_loss_by_hand(critic):
  changes = {"critic": critic, "scale_decay": 0.0, "discount": 0.5, "return_lambda": 1.0}
  agents = Agents(teams.config(**{f"actor_critic__{k}": x for k, x in changes.items()}), SPEC)
  states, ones = np.ones((3, 3, 6), "f"), np.ones((2, 3), "f")
  weights = jax.jit(agents.actor_critic.init)(KEY, states)  # Uniform, and every value is 0.
  legal = np.broadcast_to(np.arange(4) < 2, (2, 3, 4))
  imagined = ImaginedRollout(states, legal, np.zeros((2, 3), int), ones * [[9], [8]], ones / 4)
  losses = jax.jit(agents.actor_critic.losses)
  _, (spread, found) = losses(weights, weights["critic"], np.zeros(3), imagined, 0.01)
  # The returns are 9 + 8 / 8 and 8, and the second step is reached one time in four.
  np.testing.assert_allclose(spread, 0.9 * (10 - 8), 1e-4)
  expected = np.log(2) * ((10 / 1.8 - 0.01) + (8 / 1.8 - 0.01) / 4) / 2
  assert found["loss_actor"] == pytest.approx(expected, rel=1e-4)
  errors = (100 + 64 / 4) / 2 if critic == "squared" else 2 * np.log(31) * 1.25 / 2
  assert found["loss_critic"] == pytest.approx(errors, rel=1e-4)


@pytest.mark.parametrize(("scale_by", "scale"), [("returns", 1), ("advantages", 0.9 * 0.2)])
def test_only_their_own_spread_enlarges_small_advantages(scale_by, scale):
  changes = {"critic": "squared", "scale_decay": 0.0, "discount": 0.0, "scale_by": scale_by}
  agents = Agents(teams.config(**{f"actor_critic__{k}": x for k, x in changes.items()}), SPEC)
  states, ones = np.ones((3, 3, 6), "f"), np.ones((2, 3), "f")
  weights = jax.jit(agents.actor_critic.init)(KEY, states)
  rewards, legal = ones * [[0.1], [0.3]], np.ones((2, 3, 4), bool)
  imagined = ImaginedRollout(states, legal, np.zeros((2, 3), int), rewards, ones)
  losses = jax.jit(agents.actor_critic.losses)
  _, (_, found) = losses(weights, weights["critic"], np.zeros(3), imagined, 0.0)
  assert found["loss_actor"] == pytest.approx(np.log(4) * 0.2 / scale, rel=1e-4)


def test_an_annealed_entropy_bonus_follows_the_learning_rate():
  def actor_loss(**changes):
    agents, weights = made(**{f"actor_critic__{k}": x for k, x in changes.items()})
    steps = Steps.zeros(SPEC, 8).replace(legal=np.ones((8, 3, 4), bool))
    state = TeamState(weights, update.init_optimizer(agents, weights), Replay(steps, 8))
    rate = agents.config.actor_critic.optimizer.learning_rate / 4
    _, metrics = jax.jit(lambda x: update.actor_critic_step(agents, x, rate, KEY))(state)
    return float(metrics["loss_actor"])

  assert actor_loss(entropy=40.0, anneal_entropy=True) == pytest.approx(actor_loss(entropy=10.0))
