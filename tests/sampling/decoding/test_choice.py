import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rl4reason.sampling.decoding.choice import Choice, choose

DRAWS = 20_000


def drawn(probs, top_k=0, top_p=1.0):
  keys, lanes = jax.random.split(jax.random.key(0), (1, DRAWS)), np.zeros((1, DRAWS), np.int32)
  choice = Choice(jnp.float32(1), jnp.int32(top_k), jnp.float32(top_p))
  return np.asarray(jax.jit(choose)(np.log(probs)[None, None], keys, choice, lanes)[0])


@pytest.mark.parametrize("top_k", [0, 1, 7, 300])
@pytest.mark.parametrize("top_p", [1e-6, 0.5, 0.95, 1.0])
def test_draws_follow_the_distribution_that_a_sort_would_leave(top_k, top_p):
  probs = np.random.default_rng(0).dirichlet(np.ones(37))
  order = np.argsort(-probs)[: top_k or None]
  kept = order[np.cumsum(probs[order]) - probs[order] < top_p * probs[order].sum()]
  expected = DRAWS * np.isin(np.arange(37), kept) * probs / probs[kept].sum()
  counts = np.bincount(drawn(probs, top_k, top_p), minlength=37)
  assert (np.abs(counts - expected) <= 4 * np.sqrt(expected)).all()


@pytest.mark.parametrize("settings", [{"top_k": 2}, {"top_p": 0.5}])
def test_ties_stay_and_a_certain_token_is_drawn(settings):
  assert set(drawn(np.array([0.1, 0.25, 0.4, 0.25]), **settings)) == {1, 2, 3}
  with np.errstate(divide="ignore"):
    assert set(drawn(np.array([0, 0, 1.0, 0]), **settings | {"top_k": 1})) == {2}


def test_top_p_changes_only_the_draws_outside_the_nucleus():
  probs = np.array([0.05, 0.5, 0.15, 0.3])
  plain, limited = drawn(probs), drawn(probs, top_p=0.9)
  np.testing.assert_array_equal(plain != limited, plain == 0)
