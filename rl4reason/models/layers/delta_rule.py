"""The gated delta rule (arXiv:2412.06464), for one token and for a chunk of them.

Each value head has a state S [values, keys]. A token multiplies it by exp(g), adds the outer
product of beta (v - S k) and k, and outputs S q. Everything here is float32.

K is the key heads, R the value heads that share one, and C the tokens of a chunk.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rl4reason.models.attention.prefix_tree import Chunks

_product = functools.partial(jnp.matmul, precision="highest")


class Tokens(NamedTuple):
  """The rule's inputs. A token of zeros leaves the state as it is."""

  q: jax.Array  # [..., K, keys]
  k: jax.Array  # [..., K, keys]
  v: jax.Array  # [..., K, R, values]
  g: jax.Array  # [..., K, R], the logarithm of the decay
  beta: jax.Array  # [..., K, R]


def step(state: jax.Array, x: Tokens) -> tuple[jax.Array, jax.Array]:
  """Returns the states [..., K, R, values, keys] after one token each, and the tokens' outputs."""
  q, k, decay = x.q[..., None, None, :], x.k[..., None, None, :], jnp.exp(x.g)[..., None]
  written = x.beta[..., None] * (x.v - decay * (state * k).sum(-1))
  output = decay * (state * q).sum(-1) + written * (q * k).sum(-1)
  return decay[..., None] * state + written[..., None] * k, output


def chunk(state: jax.Array, x: Tokens) -> tuple[jax.Array, jax.Array]:
  """Does C `step`s with matrix products. Returns the last state, and outputs [C, K, R, values]."""
  q, k, v, g, beta = (jnp.moveaxis(y, 0, -2 if i < 3 else -1) for i, y in enumerate(x))
  total, beta = jnp.cumsum(g, -1)[..., None], beta[..., None]
  decays = jnp.exp(jnp.where(jnp.tri(g.shape[-1], dtype=bool), total - total.mT, -jnp.inf))
  both = jnp.concatenate([q, k], 1)
  q_k, k_k = (y[:, None] * decays for y in jnp.split(_product(both, k.mT), 2, 1))
  q_read, k_read = (y * jnp.exp(total) for y in jnp.split(_product(both[:, None], state.mT), 2, 2))
  # What a token writes depends on what the earlier ones wrote, which makes a triangular system.
  written = _product(_inverse(beta * k_k), beta * (v - k_read))
  kept = written * decays[..., -1, :, None]
  state = jnp.exp(total[..., -1:, :]) * state + _product(kept.mT, k[:, None])
  return state, jnp.moveaxis(q_read + _product(q_k, written), -2, 0)


@jax.custom_jvp
def _inverse(matrices: jax.Array) -> jax.Array:
  """Inverts the identity plus what lies below the diagonal, in diagonal blocks that double in size.

  On a CPU, two calls of `triangular_solve` at once can each wait for the other's threads for ever.
  """
  rows, columns = np.indices(matrices.shape[-2:])
  levels = np.where(rows > columns, np.frexp(rows ^ columns)[1], 0)
  inverse = np.eye(len(rows), dtype=np.float32) - jnp.where(levels == 1, matrices, 0)
  for level in range(2, levels.max() + 1):
    inverse -= _product(inverse, _product(jnp.where(levels == level, matrices, 0), inverse))
  return inverse


@_inverse.defjvp
def _inverse_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> Any:
  inverse = _inverse(*primals)
  return inverse, -_product(inverse, _product(jnp.tril(tangents[0], -1), inverse))


@jax.custom_vjp
def over_pack(x: Tokens, chunks: Chunks) -> jax.Array:
  """Returns the outputs [T, K, R, values] of a pack. A chunk starts from its parent's state."""
  return _forward(x, chunks)[0]


def _take(x: Any, places: jax.Array) -> Any:
  return jax.tree.map(lambda y: y.at[places].get(mode="fill", fill_value=0), x)


def _put(x: Any, places: jax.Array, values: Any) -> Any:
  return jax.tree.map(lambda y, new: y.at[places].set(new, mode="drop"), x, values)


def _forward(x: Tokens, chunks: Any) -> tuple[jax.Array, Any]:
  def advance(i: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    states, outputs = carry
    state, output = chunk(states[chunks.parents[i] + 1], _take(x, chunks.places[i]))
    return states.at[i + 1].set(state), _put(outputs, chunks.places[i], output)

  states = jnp.zeros((len(chunks.parents) + 1, *x.v.shape[1:], x.k.shape[-1]))
  states, outputs = jax.lax.fori_loop(0, chunks.count, advance, (states, jnp.zeros_like(x.v)))
  return outputs, (x, chunks, states)


def _backward(residuals: Any, d_outputs: jax.Array) -> tuple[Tokens, None]:
  """Visits the chunks from the last, so that a chunk's state has all its children's gradients."""
  x, chunks, states = residuals

  def retreat(n: jax.Array, carry: tuple[jax.Array, Tokens]) -> tuple[jax.Array, Tokens]:
    (d_states, d_x), i = carry, chunks.count - 1 - n
    parent, places = chunks.parents[i] + 1, chunks.places[i]
    _, pull_back = jax.vjp(chunk, states[parent], _take(x, places))
    d_state, d_own = pull_back((d_states[i + 1], _take(d_outputs, places)))
    return d_states.at[parent].add(d_state), _put(d_x, places, d_own)

  zeros = jax.tree.map(jnp.zeros_like, (states, x))
  return jax.lax.fori_loop(0, chunks.count, retreat, zeros)[1], None


over_pack.defvjp(_forward, _backward)
