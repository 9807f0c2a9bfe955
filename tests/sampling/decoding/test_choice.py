import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rl4reason.sampling.decoding.choice import Choice, choose, truncate


def choice(top_k=0, top_p=1.0):
  return Choice(jnp.float32(1), jnp.int32(top_k), jnp.float32(top_p))


@pytest.mark.parametrize("top_k", [0, 1, 7, 300])
@pytest.mark.parametrize("top_p", [1e-6, 0.5, 0.95, 1.0])
def test_truncation_keeps_what_a_sort_would(top_k, top_p):
  probs = np.asarray(jax.nn.softmax(3 * np.random.default_rng(0).normal(size=(20, 300))))
  kept = jax.jit(truncate)(probs, choice(top_k, top_p))
  for row, found in zip(probs, kept, strict=True):
    order = np.argsort(-row)[: top_k or None]
    before = np.cumsum(row[order], dtype=float) - row[order]
    expected = order if top_p == 1 else order[before < top_p * row[order].sum()]
    assert set(np.flatnonzero(found)) == set(expected)


@pytest.mark.parametrize("top_k", [0, 5])
def test_draws_follow_the_distribution(top_k):
  draws, probs = 20_000, np.random.default_rng(0).dirichlet(np.ones(37))
  keys = jax.random.split(jax.random.key(0), (1, draws))
  tokens = jax.jit(choose)(np.log(np.tile(probs, (1, draws, 1))), keys, choice(top_k))
  probs = np.where(probs >= np.sort(probs)[-top_k], probs, 0)
  expected = draws * probs / probs.sum()
  assert (np.abs(np.bincount(tokens[0], minlength=37) - expected) <= 4 * np.sqrt(expected)).all()
