"""Attention of one block of queries to one block of keys (FlashAttention, arXiv:2205.14135).

The blockwise and Pallas kernels share this maths. Axis letters are those of `devices/arrays.py`:
queries are [..., Q, H], keys and values are [..., S, H], and the mask `visible` is [Q, S].
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from rl4reason.models.precision import as_bits, from_bits
from rl4reason.models.products import matmul, outer_sum

# The score of a masked key. It is finite, so that a fully masked query has finite gradients.
MASKED = -1e30
SAVED = "attention"  # The `checkpoint_name` of the outputs that remat should save, not recompute.

Triple = tuple[jax.Array, jax.Array, jax.Array]


def visibility(queries: jax.Array, keys: jax.Array, ends: jax.Array) -> jax.Array:
  """Returns the attention mask [Q, S] of a block, by the rule of `PrefixTreeMask`.

  Args:
    queries: the queries' indices in the pack, [Q, 1].
    keys: the keys' indices in the pack, [1, S].
    ends: the keys' entries of `PrefixTreeMask.ends`, [1, S].
  """
  return (keys <= queries) & (queries < ends)


def absorb(state: Triple, q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array) -> Triple:
  """Adds a block of keys to an online softmax, and returns the new state.

  The state is the unnormalised output [..., Q, H], the largest score so far [..., Q, 1], and the
  sum of the unnormalised weights [..., Q, 1].
  """
  output, max_score, total = state
  scores = _scores(q, k, visible)
  new_max = jnp.maximum(max_score, scores.max(-1, keepdims=True))
  weights, rescale = jnp.exp(scores - new_max), jnp.exp(max_score - new_max)
  output = rescale * output + matmul(weights, v)
  return output, new_max, rescale * total + weights.sum(-1, keepdims=True)


def gradients(
  q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array, upstream: Triple
) -> Triple:
  """Returns one block's contribution to the gradients of q, k and v.

  `upstream` holds the gradient of the output [..., Q, H], the log-sum-exp of each query's scores
  [..., Q, 1], and the dot product of each query's output with that gradient [..., Q, 1].
  """
  d_out, logsumexp, out_dot_grad = upstream
  weights = jnp.exp(_scores(q, k, visible) - logsumexp)
  d_scores = weights * (matmul(d_out, v, transpose_b=True) - out_dot_grad) * q.shape[-1] ** -0.5
  d_scores, weights = d_scores.astype(k.dtype), weights.astype(v.dtype)
  return matmul(d_scores, k), outer_sum(d_scores, q), outer_sum(weights, d_out)


def differentiable(
  forward: Callable[..., tuple[jax.Array, jax.Array]], backward: Callable[..., Triple]
) -> Callable[..., jax.Array]:
  """Joins a kernel's two passes into one function `attend(q, k, v, ends)` with a custom VJP.

  Args:
    forward: maps (q, k, v, ends) to the output [..., Q, H] and the log-sum-exp [..., Q, 1].
    backward: maps (q, k, v, ends, upstream) to the gradients of q, k and v. See `gradients`.
  """

  def with_residuals(*inputs: jax.Array) -> tuple[jax.Array, Any]:
    out, logsumexp = forward(*inputs)
    # The log-sum-exp is saved without its last axis, which a TPU would pad from 1 to 128.
    out, logsumexp = checkpoint_name((as_bits(out), logsumexp[..., 0]), SAVED)
    out = from_bits(out)
    return out, (inputs, out, logsumexp)

  def pull_back(residuals: Any, d_out: jax.Array) -> tuple[jax.Array | None, ...]:
    inputs, out, logsumexp = residuals
    out_dot_grad = (out.astype(jnp.float32) * d_out).sum(-1, keepdims=True)
    grads = backward(*inputs, (d_out, logsumexp[..., None], out_dot_grad))
    return *(grad.astype(out.dtype) for grad in grads), None

  attend = jax.custom_vjp(lambda q, k, v, ends: forward(q, k, v, ends)[0])
  attend.defvjp(with_residuals, pull_back)
  return attend


def _scores(q: jax.Array, k: jax.Array, visible: jax.Array) -> jax.Array:
  return jnp.where(visible, matmul(q, k, transpose_b=True) * q.shape[-1] ** -0.5, MASKED)
