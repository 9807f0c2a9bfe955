"""The maths of one block of queries against one block of keys (FlashAttention, arXiv:2205.14135).

Queries are [..., Q, H], keys and values [..., S, H], and `visible` is [Q, S].
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

# Finite, so that a query that sees nothing in a block gives finite values and gradients.
MASKED = -1e30
SAVED = "attention"  # Names what a backward pass should keep, and not compute again.

Triple = tuple[jax.Array, jax.Array, jax.Array]


def visibility(queries: jax.Array, keys: jax.Array, ends: jax.Array) -> jax.Array:
  """From the places of the queries [Q, 1] and of the keys [1, S], and the keys' ends [1, S]."""
  return (keys <= queries) & (queries < ends)


def absorb(state: Triple, q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array) -> Triple:
  """Adds a block to a running softmax: (weighted values, largest score, sum of weights)."""
  mixed, peak, total = state
  scores = _scores(q, k, visible)
  new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
  weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
  mixed = decay * mixed + _dot("...qs,...sh->...qh", weights, v)
  return mixed, new_peak, decay * total + weights.sum(-1, keepdims=True)


def gradients(
  q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array, upstream: Triple
) -> Triple:
  """A block's share of the gradients of q, k and v.

  `upstream` has the output's gradient, and for each query [..., Q, 1] the log of the softmax's
  denominator and the product of the output with its gradient.
  """
  d_out, log_total, overlap = upstream
  weights = jnp.exp(_scores(q, k, visible) - log_total)
  d_scores = weights * (_dot("...qh,...sh->...qs", d_out, v) - overlap) * q.shape[-1] ** -0.5
  return (
    _dot("...qs,...sh->...qh", d_scores, k),
    _dot("...qs,...qh->...sh", d_scores, q),
    _dot("...qs,...qh->...sh", weights, d_out),
  )


def differentiable(
  forward: Callable[..., tuple[jax.Array, jax.Array]], backward: Callable[..., Triple]
) -> Callable[..., jax.Array]:
  """Joins `forward(q, k, v, ends) -> (out, log_total)` and `backward(q, k, v, ends, upstream)`."""

  def with_residuals(*inputs: jax.Array) -> tuple[jax.Array, Any]:
    out, log_total = forward(*inputs)
    # Without its last axis, which a TPU would pad from 1 to 128.
    out, log_total = checkpoint_name((out, log_total[..., 0]), SAVED)
    return out, (inputs, out, log_total)

  def pull_back(residuals: Any, d_out: jax.Array) -> tuple[jax.Array | None, ...]:
    inputs, out, log_total = residuals
    overlap = (out.astype(jnp.float32) * d_out).sum(-1, keepdims=True)
    grads = backward(*inputs, (d_out, log_total[..., None], overlap))
    return *(grad.astype(out.dtype) for grad in grads), None

  attend = jax.custom_vjp(lambda q, k, v, ends: forward(q, k, v, ends)[0])
  attend.defvjp(with_residuals, pull_back)
  return attend


def _scores(q: jax.Array, k: jax.Array, visible: jax.Array) -> jax.Array:
  return jnp.where(visible, _dot("...qh,...sh->...qs", q, k) * q.shape[-1] ** -0.5, MASKED)


def _dot(equation: str, a: jax.Array, b: jax.Array) -> jax.Array:
  return jnp.einsum(equation, a.astype(b.dtype), b, preferred_element_type=jnp.float32)
