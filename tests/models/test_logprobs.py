import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rl4reason.models.logprobs import token_logprobs
from tests import tiny


def inputs(vocab=50, time=7):
  rng = np.random.default_rng(0)
  hidden, head = (rng.normal(size=s).astype(np.float32) for s in [(2, 3, time, 8), (vocab, 8)])
  return hidden, head, rng.integers(0, vocab, (2, 3, time)), rng.random((2, 3, time)) < 0.6


@pytest.mark.parametrize(("chunk", "vocab_chunk_size"), [(1, None), (5, 8), (256, 25)])
def test_chunks_give_the_plain_values_and_gradients(chunk, vocab_chunk_size):
  hidden, head, targets, mask = inputs()
  weights = np.random.default_rng(1).normal(size=(2, *mask.shape))

  def plain(hidden, head):
    log_probs = jax.nn.log_softmax(hidden @ head.T / 0.7)
    picked = jnp.take_along_axis(log_probs, targets[..., None], -1)[..., 0]
    return picked * mask, -(jnp.exp(log_probs) * log_probs).sum(-1) * mask

  def chunked(hidden, head):
    return token_logprobs(
      hidden,
      head,
      targets,
      mask,
      0.7,
      with_entropy=True,
      chunk=chunk,
      vocab_chunk_size=vocab_chunk_size,
    )

  def outputs(function):
    values, pull = jax.vjp(function, hidden, head)
    return values, pull(tuple(jnp.float32(weights)))

  found, expected = (jax.jit(functools.partial(outputs, f))() for f in (chunked, plain))
  tiny.assert_trees_close(found, expected, 1e-5)


def test_tokens_with_no_loss_are_never_projected():
  hidden, head, targets, mask = inputs()
  hidden[~mask] = np.nan

  def total(head):
    return token_logprobs(hidden, head, targets, mask, 1.0, chunk=1)[0].sum()

  assert np.isfinite(jax.jit(jax.grad(total))(head)).all()


def test_the_whole_logits_never_exist():
  hidden, head, targets, mask = inputs(vocab=20_000, time=500)

  def total(hidden, head, mask):
    return sum(token_logprobs(hidden, head, targets, mask, 1.0, with_entropy=True, chunk=32)).sum()

  compiled = jax.jit(jax.grad(total, (0, 1))).lower(hidden, head, mask).compile()
  assert compiled.memory_analysis().temp_size_in_bytes < 4 * targets.size * 20_000 / 10
