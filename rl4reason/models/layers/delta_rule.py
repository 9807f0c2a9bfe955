"""The gated delta rule (arXiv:2412.06464), for one token and for a chunk of them.

Each value head has a state S [values, keys]. A token multiplies it by exp(g), adds the outer
product of beta (v - S k) and k, and outputs S q. Everything here is float32.

K is the key heads, R the value heads that share one, and C the tokens of a chunk.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from rl4reason.models.attention.blocks import SAVED
from rl4reason.models.attention.prefix_tree import Chunks
from rl4reason.models.products import row_major


class Tokens(NamedTuple):
  """The rule's inputs. A token of zeros leaves the state as it is."""

  q: jax.Array  # [..., K, keys]
  k: jax.Array  # [..., K, keys]
  v: jax.Array  # [..., K, R, values]
  g: jax.Array  # [..., K, R], the logarithm of the decay
  beta: jax.Array  # [..., K, R]


def step(state: jax.Array, x: Tokens) -> tuple[jax.Array, jax.Array]:
  """Returns the states [..., K, R x values, keys] after one token each, and the tokens' outputs."""
  decay, beta = (y.repeat(x.v.shape[-1], -1) for y in (jnp.exp(x.g), x.beta))
  q, k = x.q[..., None, :], x.k[..., None, :]
  written = beta * (x.v.reshape(decay.shape) - decay * (state * k).sum(-1))
  outputs = decay * (state * q).sum(-1) + written * (k * q).sum(-1)
  # Unless the sums are done first, XLA copies the states in place of overwriting them.
  state, written, outputs = jax.lax.optimization_barrier((state, written, outputs))
  return decay[..., None] * state + written[..., None] * k, outputs.reshape(x.v.shape)


def chunk(state: jax.Array, x: Tokens, inverse: Any = None) -> tuple[jax.Array, jax.Array, Any]:
  """Applies the rule to C consecutive tokens at once, with matrix products.

  Returns:
    The last state, the outputs [C, K, R, values], and an `inverse` [K x R, C, C] that spares a
    later call on the same tokens most of its products.
  """
  (size, heads, repeats, _), count = x.v.shape, x.g[0].size
  q, k = (y.swapaxes(0, 1).repeat(repeats, 0) for y in (x.q, x.k))
  v, g, beta = (y.reshape(size, count, -1).swapaxes(0, 1) for y in (x.v, x.g, x.beta))
  state, total, whole = state.reshape(count, -1, k.shape[-1]), g.cumsum(1), g.sum(1, keepdims=True)
  decays = jnp.exp(jnp.where(jnp.tri(size, dtype=bool), total - total.mT, -jnp.inf))
  both = jnp.concatenate([q, k], 1)
  q_k, k_k = (y * decays for y in jnp.split(_product(both, k.mT), 2, 1))
  q_read, k_read = (y * jnp.exp(total) for y in jnp.split(_product(both, state.mT), 2, 1))
  # What a token writes depends on what the earlier ones wrote, which makes a triangular system.
  inverse = _inverse(beta * k_k, inverse)
  written = _product(inverse, beta * (v - k_read))
  state = jnp.exp(whole) * state + _product((written * jnp.exp(whole - total)).mT, k)
  outputs = (q_read + _product(q_k, written)).swapaxes(0, 1)
  return state.reshape(heads, -1, k.shape[-1]), outputs.reshape(x.v.shape), inverse


@jax.custom_vjp
def _product(a: jax.Array, b: jax.Array) -> jax.Array:
  """Multiplies stacks of matrices. A CPU is quick only if `a` is stored row by row."""
  return jax.lax.optimization_barrier(jnp.matmul(row_major(a), b, precision="highest"))


_product.defvjp(
  lambda a, b: (_product(a, b), (a, b)),
  lambda inputs, d_y: (_product(d_y, inputs[1].mT), _product(inputs[0].mT, d_y)),
)


@jax.custom_vjp
def _inverse(matrices: jax.Array, known: Any) -> jax.Array:
  """Inverts the identity plus what lies below the diagonal, in diagonal blocks that double in size.

  On a CPU, two calls of `triangular_solve` at once can each wait for the other's threads for ever.
  """
  if known is not None:
    return known
  rows, columns = np.indices(matrices.shape[-2:])
  levels = np.where(rows > columns, np.frexp(rows ^ columns)[1], 0)
  inverse = jnp.eye(len(rows)) - jnp.where(levels == 1, matrices, 0)
  for level in range(2, levels.max() + 1):
    inverse -= _product(inverse, _product(jnp.where(levels == level, matrices, 0), inverse))
  return inverse


_inverse.defvjp(
  lambda *inputs: (_inverse(*inputs),) * 2,
  lambda inverse, d_y: (-jnp.tril(_product(_product(inverse.mT, d_y), inverse.mT), -1), None),
)


@jax.custom_vjp
def over_pack(x: Tokens, chunks: Chunks) -> jax.Array:
  """Returns the outputs [T, K, R, values] of a pack. A chunk starts from its parent's state."""
  return _forward(x, chunks)[0]


def _take(x: Any, places: jax.Array) -> Any:
  return jax.tree.map(lambda y: y.at[places].get(mode="fill", fill_value=0), x)


def _put(x: Any, places: jax.Array, values: Any) -> Any:
  return jax.tree.map(lambda y, new: y.at[places].set(new, mode="drop"), x, values)


def _zeros(shape: tuple[int, ...], source: jax.Array) -> jax.Array:
  """Returns zeros that depend on `source`. XLA would make constant ones once, and copy them."""
  return jnp.full(shape, 0 * source.ravel()[0])


def _states_for(x: Tokens, chunks: Any, source: jax.Array) -> jax.Array:
  """Returns room for the state after each chunk, behind one of zeros for those without a parent."""
  return _zeros((len(chunks.parents) + 1, x.k.shape[1], x.v[0, 0].size, x.k.shape[-1]), source)


def _run(x: Tokens, chunks: Any, known: Any) -> tuple[jax.Array, ...]:
  """Returns the states, the outputs and the inverses of all the chunks."""

  def advance(i: jax.Array, carry: Any) -> Any:
    (states, outputs, inverses), places = carry, chunks.places[i]
    inputs = _take(x, places), None if known is None else known[i]
    state, output, inverse = chunk(states[chunks.parents[i] + 1], *inputs)
    return states.at[i + 1].set(state), _put(outputs, places, output), inverses.at[i].set(inverse)

  count, size = chunks.places.shape
  outputs, inverses = _zeros(x.v.shape, x.g), _zeros((count, x.g[0].size, size, size), x.g)
  states = _states_for(x, chunks, x.g if known is None else known)
  return jax.lax.fori_loop(0, chunks.count, advance, (states, outputs, inverses))


def _forward(x: Tokens, chunks: Any) -> tuple[jax.Array, Any]:
  outputs, inverses = checkpoint_name(_run(x, chunks, None)[1:], SAVED)
  return outputs, (x, chunks, inverses)


def _backward(residuals: Any, d_outputs: jax.Array) -> tuple[Tokens, None]:
  """Visits the chunks from the last, so that a chunk's state has all its children's gradients."""
  x, chunks, inverses = residuals
  states = _run(x, chunks, inverses)[0]  # They are too large to keep for every layer.

  def retreat(n: jax.Array, carry: Any) -> Any:
    (d_states, d_last, d_x), i = carry, chunks.count - 1 - n
    parent, places = chunks.parents[i] + 1, chunks.places[i]
    _, pull_back = jax.vjp(
      lambda s, y: chunk(s, y, inverses[i])[:2], states[parent], _take(x, places)
    )
    d_state, d_own = pull_back((d_last, _take(d_outputs, places)))
    d_states = d_states.at[parent].add(d_state)
    # The next gradient is read after that write. Read before it, XLA would copy all of them.
    return d_states, d_states[i], _put(d_x, places, d_own)

  d_x = jax.tree.map(lambda y: _zeros(y.shape, d_outputs), x)
  zeros = _states_for(x, chunks, d_outputs), jnp.zeros_like(states[0]), d_x
  return jax.lax.fori_loop(0, chunks.count, retreat, zeros)[2], None


over_pack.defvjp(_forward, _backward)
