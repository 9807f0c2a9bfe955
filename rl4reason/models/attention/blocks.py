"""Attention of one block of queries to one block of keys (FlashAttention, arXiv:2205.14135).

The blockwise and Pallas kernels share this maths. Axis letters are those of `devices/arrays.py`:
queries are [..., Q, H], keys and values are [..., S, H], and the mask `visible` is [Q, S].
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from rl4reason.models.precision import as_bits, from_bits
from rl4reason.models.products import matmul, outer_sum

# The score of a masked key. It is finite, so that a fully masked query has finite gradients.
MASKED = -1e30
SAVED = "attention"  # The `checkpoint_name` of the outputs that remat should save, not recompute.

Triple = tuple[jax.Array, jax.Array, jax.Array]


@flax.struct.dataclass
class Window:
  """A sliding window. Whether it applies is data, so that all layers can share one program."""

  applies: Any  # A boolean scalar.
  size: int = flax.struct.field(pytree_node=False)

  @property
  def tokens(self) -> jax.Array:
    """How many tokens a query sees, with its own."""
    return jnp.where(self.applies, self.size, 2**30)


class Reach(NamedTuple):
  """Which queries of a pack see each of its keys. The arrays are [T]."""

  ends: Any  # Those of the `PrefixTreeMask`.
  depths: Any = None  # Each token's, under a window.
  horizons: Any = None  # The first depth from which each key is outside the window.


def visibility(queries: Any, keys: Any, ends: Any, depths: Any = None, horizons: Any = None) -> Any:
  """Returns the attention mask [Q, S] of a block, by the rule of `PrefixTreeMask`.

  Args:
    queries: the queries' indices in the pack, [Q, 1].
    keys: the keys' indices in the pack, [1, S].
    ends: the keys' entries of `Reach.ends`, [1, S].
    depths: the queries' entries of `Reach.depths`, [Q, 1], if there is a window.
    horizons: the keys' entries of `Reach.horizons`, [1, S], likewise.
  """
  visible = (keys <= queries) & (queries < ends)
  return visible if depths is None else visible & (depths < horizons)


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
  """Joins a kernel's two passes into one function `attend(q, k, v, reach)` with a custom VJP.

  Args:
    forward: maps (q, k, v, reach) to the output [..., Q, H] and the log-sum-exp [..., Q, 1].
    backward: maps (q, k, v, reach, upstream) to the gradients of q, k and v. See `gradients`.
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

  attend = jax.custom_vjp(lambda q, k, v, reach: forward(q, k, v, reach)[0])
  attend.defvjp(with_residuals, pull_back)
  return attend


def _scores(q: jax.Array, k: jax.Array, visible: jax.Array) -> jax.Array:
  return jnp.where(visible, matmul(q, k, transpose_b=True) * q.shape[-1] ** -0.5, MASKED)
