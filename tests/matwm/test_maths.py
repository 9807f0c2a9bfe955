import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rl4reason.matwm import distributions as dist
from rl4reason.matwm.actor_critic import lambda_returns
from rl4reason.matwm.config import ReplayConfig
from rl4reason.matwm.envs.interface import Spec
from rl4reason.matwm.evaluation import wilson
from rl4reason.matwm.networks import _doubled
from rl4reason.matwm.replay import Replay, Steps


def test_two_hot_decodes_to_its_number():
  numbers = np.array([-100, -0.3, 0, 0.02, 7.5], np.float32)
  weights = dist.two_hot(numbers, 63, 5.0)
  assert ((weights > 1e-6).sum(-1) <= 2).all()
  np.testing.assert_allclose(dist.two_hot_mean(jnp.log(weights), 5.0), numbers, 1e-4, 1e-6)
  assert dist.two_hot(np.float32(1e9), 63, 5.0)[-1] == 1


def test_latents_are_drawn_by_their_chances_and_pass_the_gradient_straight_through():
  probs = dist.latent_probs(jnp.log(jnp.array([0.1, 0.6, 1e-30, 0.3])), 4)
  np.testing.assert_allclose(probs[0], [0.1015, 0.5965, 0.0025, 0.2995], 1e-5)
  drawn = dist.sample_latent(jnp.broadcast_to(probs, (40_000, 1, 4)), jax.random.key(0))
  assert set(np.unique(drawn)) == {0, 1}
  np.testing.assert_allclose(drawn.mean(0), probs[0], atol=0.007)
  slope = jax.grad(lambda p: dist.sample_latent(p, jax.random.key(0)) @ jnp.arange(4.0))(probs)
  assert slope.tolist() == [[0, 1, 2, 3]]


def test_a_predicted_mask_is_never_empty_and_has_only_actions_that_exist():
  logits, exists = np.array([[2.0, -1, 3], [-3, -1, 5]]), np.array([True, True, False])
  assert dist.predicted_legal(logits, exists).tolist() == [[1, 0, 0], [0, 1, 0]]


def test_lambda_returns_bootstrap_from_the_next_value_and_stop_at_an_end():
  rewards, values = jnp.array([1.0, 2, 3]), jnp.array([99.0, 10, 20, 30])
  # 3 + 0.5 * 30 = 18; then 2, since the episode ends; then 1 + 0.5 * (0.75 * 10 + 0.25 * 2).
  assert lambda_returns(rewards, jnp.array([0.5, 0, 0.5]), values, 0.25).tolist() == [5, 2, 18]


def test_wilsons_interval():
  assert wilson(0, 200) == pytest.approx([0, 0.01885], abs=1e-5)
  assert wilson(81, 263) == pytest.approx([0.2553, 0.3662], abs=1e-4)


def test_doubling_after_a_small_convolution_is_a_transposed_one():
  rng, axes = np.random.default_rng(0), ("NHWC", "HWIO", "NHWC")
  x, kernel = rng.normal(size=(1, 3, 3, 2)), rng.normal(size=(4, 4, 2, 5))
  small = kernel.reshape(2, 2, 2, 2, 2, 5)[:, ::-1, :, ::-1].transpose(0, 2, 4, 1, 3, 5)
  y = jax.lax.conv_general_dilated(
    x, small.reshape(2, 2, 2, 20), (1, 1), [(1, 1)] * 2, dimension_numbers=axes
  )
  np.testing.assert_allclose(
    _doubled(y), jax.lax.conv_transpose(x, kernel, (2, 2), "SAME"), 0, 1e-5
  )


def numbered(capacity, count):
  """Agent i's action at step n is 10 n + i."""
  spec = Spec(("a", "b", "c"), (1,), (2, 2, 2))
  replay = Replay(Steps.zeros(spec, capacity), 0)
  for part in np.array_split(10 * np.arange(count)[:, None] + np.arange(3), 3):
    replay = replay.add(Steps.zeros(spec, len(part)).replace(actions=part))
  return replay


def drawn(replay, config, draws):
  draw = jax.jit(jax.vmap(lambda key, turn: replay.recent(config, key, turn)))
  return jax.device_get(draw(jax.random.split(jax.random.key(0), draws), np.arange(draws)))


@pytest.mark.parametrize("count", [16, 130])
def test_windows_are_real_disjoint_and_shared_equally(count):
  replay = numbered(50, count)
  batches = drawn(replay, ReplayConfig(batch=8, window=4), 300)
  times, agents = np.divmod(batches.actions, 10)
  assert (np.diff(times) == 1).all() and (agents == batches.agents[..., None]).all()
  assert set(times.ravel()) == set(range(max(0, count - 50), count))
  assert all(len(np.unique(batch)) == batch.size for batch in batches.actions)
  assert np.bincount(batches.agents[:3].ravel()).tolist() == [8, 8, 8]
  others = np.array([[1, 2], [0, 2], [0, 1]])[agents]
  assert (batches.teammates == 10 * times[..., None] + others).all()
  times = replay.uniform(300, 4, jax.random.key(0)).actions // 10
  assert (np.diff(times) == 1).all() and set(times.ravel().tolist()) == set(
    range(max(0, count - 50), count)
  )


@pytest.mark.parametrize(("decay", "share"), [(0.9998, 0.865), (1.0, 0.2)])
def test_the_newest_fifth_gets_its_share(decay, share):
  batches = drawn(numbered(50_000, 50_000), ReplayConfig(decay=decay, batch=3), 1000)
  assert (batches.actions // 10 >= 40_000).mean() == pytest.approx(share, abs=0.025)
