"""Hand-computed values and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from rl4reason import Objective, UserError
from rl4reason.learner import objectives
from tests import tiny


@pytest.mark.parametrize(
  ("name", "first", "rest"),
  [
    ("grpo", 1.499997, -0.499999),
    ("dapo", 1.499997, -0.499999),
    ("gspo", 1.499997, -0.499999),
    ("dr_grpo", 0.75, -0.25),
    ("rloo", 1, -1 / 3),
  ],
)
def test_advantages(name, first, rest):
  found = objectives.advantages(np.array([1.0, 0, 0, 0]), Objective.named(name).advantage)
  assert_allclose(found, [first, rest, rest, rest], atol=1e-7)


@pytest.mark.parametrize("kind", ["standardised", "centred", "leave_one_out"])
def test_equal_rewards_give_exactly_zero_and_one_sample_has_no_baseline(kind):
  for value in np.random.default_rng(0).random(50, np.float32):
    assert not objectives.advantages(np.full(7, value), kind).any()
  assert objectives.advantages(np.array([0.7]), kind) == [0.7]


@pytest.mark.parametrize(
  ("advantage", "ratio", "expected", "clipped"),
  [
    (1, 1.5, -1.28, True),
    (1, 0.5, -0.5, False),
    (-1, 0.5, 0.8, True),
    (-1, 1.5, 1.5, False),
    (-1, 5, 3, True),
  ],
)
def test_clipped_surrogate(advantage, ratio, expected, clipped):
  objective = Objective(clip_high=0.28)

  def loss(logprob):
    return tiny.policy_loss(objective, logprob, 0.0, jnp.float32(advantage), jnp.bool_(True))

  (value, flag), gradient = jax.value_and_grad(loss, has_aux=True)(jnp.log(ratio))
  assert (value, flag) == (pytest.approx(expected), clipped)
  assert gradient == pytest.approx(0 if clipped else -advantage * ratio)


@pytest.mark.parametrize(
  ("kind", "expected"), [("sequence", 2.5), ("token", 2.666667), ("constant", 1.0), ("sum", 8.0)]
)
def test_normalisations_ignore_empty_rows(kind, expected):
  assert objectives.row_weights(np.array([2, 4]), kind, 8) @ [4, 12] == pytest.approx(expected)
  assert objectives.row_weights(np.array([2, 0, 4]), kind, 8) @ [4, 9, 12] == pytest.approx(
    expected
  )
  assert not objectives.row_weights(np.array([0, 0]), kind, 8).any()


@pytest.mark.parametrize(
  ("estimator", "value", "gradient"),
  [
    ("k1", 0.693147, 0.693147),
    ("k2", 0.240227, 0.693147),
    ("k3", 0.193147, 0.5),
    ("k3+", 0.193147, 0.693147),
  ],
)
def test_kl_estimators(estimator, value, gradient):
  estimate = jax.value_and_grad(objectives.kl_estimate)
  assert_allclose(estimate(jnp.log(0.5), jnp.log(0.25), estimator), [value, gradient], atol=1e-6)
  assert np.isfinite(estimate(-500.0, 0.0, estimator)).all()


@pytest.mark.parametrize("name", ["grpo", "gspo"])
def test_a_huge_ratio_keeps_the_gradient_finite(name):
  def loss(logprobs):
    ones = jnp.ones(2)
    return tiny.policy_loss(Objective.named(name), logprobs, -500 * ones, -ones, ones > 0)[0].sum()

  assert np.isfinite(jax.grad(loss)(jnp.zeros(2))).all()


def test_gspo_ratio_is_the_geometric_mean_and_clips_whole_rows():
  log_ratio, mask = jnp.array([0.1, -0.2, 0.4, 0.0]), jnp.array([True, True, True, False])
  assert_allclose(objectives.sequence_ratio(log_ratio, mask), 1.105171, atol=1e-6)

  def gradient(advantage):
    gspo = Objective.named("gspo")
    return jax.grad(lambda x: tiny.policy_loss(gspo, x, 0, advantage, mask)[0][:3].sum())(log_ratio)

  assert not gradient(1.0).any()
  assert_allclose(gradient(-1.0), [1.105171] * 3 + [0], atol=1e-6)


def test_overlong_penalty():
  lengths = np.array([100, 16384, 18432, 20480])
  assert_allclose(objectives.overlong_penalty(lengths, 20480, 4096), [0, 0, -0.5, -1])


@pytest.mark.parametrize(("kind", "expected"), [("token", [1.25, 2, 0.5]), ("sequence", [1.875])])
def test_truncated_importance_weights(kind, expected):
  old, sampled = jnp.log(jnp.array([[0.5, 0.3, 0.1], [0.4, 0.1, 0.2]]))
  weights = objectives.mismatch_weights(old, sampled, Objective(mismatch=kind))
  assert_allclose(weights, expected, rtol=1e-6)


def test_an_unknown_objective_gets_a_suggestion():
  with pytest.raises(UserError, match="Did you mean 'dr_grpo'"):
    Objective.named("drgrpo")


def test_cispo_clips_the_weight_and_keeps_every_tokens_gradient():
  old, advantages = jnp.full(4, -3.0), jnp.array([1.0, 1, -1, -1])
  new = old + jnp.log(jnp.array([0.1, 8, 0.1, 8]))

  def loss(logprobs):
    per_token, clipped = tiny.policy_loss(
      Objective.named("cispo"), logprobs, old, advantages, old < 0
    )
    return per_token.sum(), clipped

  slopes, clipped = jax.grad(loss, has_aux=True)(new)
  assert slopes.tolist() == pytest.approx([-0.1, -5, 0.1, 5])
  assert clipped.tolist() == [False, True, False, True]
