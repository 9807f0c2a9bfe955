"""Choosing the next token: greedy or at a temperature, with top-k and top-p, without a sort."""

import functools
import math
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp

from rl4reason.devices.arrays import Array

_INFINITY = 0x7F800000  # The bits of a float32.


@flax.struct.dataclass
class Choice:
  """Each row's temperature, top-k and top-p. As arrays [B, G], changing them compiles nothing."""

  temperature: Array  # 0 is greedy
  top_k: Array  # 0 keeps every token
  top_p: Array  # 1 keeps every token


def choose(
  log_probs: jax.Array, keys: jax.Array, choice: Choice, lanes: Array | None = None
) -> jax.Array:
  """Draws a token for each key [B, D], from tempered `log_probs` [B, G, V].

  `lanes` [B, D] says which of the G distributions each key draws from. Without it, D is G.
  """
  is_sampled, shape = jnp.asarray(choice.temperature > 0), keys.shape

  def sample() -> jax.Array:
    top_p = by_draw(jnp.broadcast_to(choice.top_p, log_probs.shape[:2]), lanes)
    everything = jnp.full(log_probs.shape[:2], -jnp.inf)
    has_k = jnp.any(choice.top_k > 0)
    floor = jax.lax.cond(has_k, lambda: _floor_of_top_k(log_probs, choice), lambda: everything)
    return jax.vmap(_draw)(keys, log_probs, floor, lanes, top_p)

  def with_greedy() -> jax.Array:
    is_own = by_draw(jnp.broadcast_to(is_sampled, log_probs.shape[:2]), lanes)
    return jnp.where(is_own, sampled, by_draw(log_probs.argmax(-1), lanes))

  sampled = jax.lax.cond(is_sampled.any(), sample, lambda: jnp.zeros(shape, jnp.int32))
  return jax.lax.cond(is_sampled.all(), lambda: sampled, with_greedy)


def by_draw(x: jax.Array, lanes: Array | None) -> jax.Array:
  """Returns the entries [B, D, ...] of `x` [B, G, ...] at each draw's lane."""
  return x if lanes is None else jax.vmap(lambda x, own: x[own])(x, lanes)


def _floor_of_top_k(log_probs: jax.Array, choice: Choice) -> jax.Array:
  """Returns the log-probability [B, G] that a token must exceed to be in the top k. Ties stay.

  Positive floats order as their bits do, so the k-th is found exactly, a bit at a time.
  """
  bits = jax.lax.bitcast_convert_type(jnp.abs(log_probs), jnp.int32)

  def try_bit(i: jax.Array, kth: jax.Array) -> jax.Array:
    raised = kth | (1 << (30 - i))
    return jnp.where((bits < raised[..., None]).sum(-1) < choice.top_k, raised, kth)

  kth = jax.lax.fori_loop(0, 31, try_bit, jnp.zeros(bits.shape[:-1], jnp.int32))
  # A device may flush a subnormal number to zero, so the floor is never one.
  floor = -jax.lax.bitcast_convert_type(jnp.clip(kth, 1 << 23, _INFINITY - 1) + 1, jnp.float32)
  return jnp.where(choice.top_k > 0, floor, -jnp.inf)


def _draw(
  keys: jax.Array, log_probs: jax.Array, floor: jax.Array, lanes: Array | None, top_p: Array
) -> jax.Array:
  """Draws [D] tokens from those of `log_probs` [G, V] that lie above their lane's `floor` [G].

  It chooses a block of tokens and then a token in it. That takes about 2 sqrt(V) random numbers,
  where a single Gumbel draw takes V.

  Top-p is met by rejection. A token is outside the nucleus if the likelier ones already hold
  `top_p` of the mass, and the next is then drawn from those. So a few passes over V do for all.
  """
  size = log_probs.shape[-1]
  width = 1 << math.isqrt(size).bit_length()

  def of_draws(x: jax.Array) -> jax.Array:
    return x if lanes is None else x[lanes]

  def mass_by_block(log_probs: jax.Array, floor: jax.Array) -> jax.Array:
    probs = jnp.where(log_probs > floor[:, None], jnp.exp(log_probs), 0)
    blocks = jnp.pad(probs, ((0, 0), (0, -size % width))).reshape(len(probs), -1, width)
    return jax.lax.optimization_barrier(blocks.sum(-1))  # Or their total would take another pass.

  @jax.vmap
  def draw(key: jax.Array, masses: jax.Array, lane: Array, floor: jax.Array) -> Any:
    block_key, token_key = jax.random.split(key)
    ids = jax.random.categorical(block_key, jnp.log(masses)) * width + jnp.arange(width)
    own = log_probs.at[lane, ids].get(mode="fill", fill_value=-jnp.inf)
    index = jax.random.categorical(token_key, jnp.where(own > floor, own, -jnp.inf))
    return ids[index], own[index]

  def redraw(state: Any) -> Any:
    attempt, is_open, token, own = state
    likelier = mass_by_block(of_draws(log_probs), own)
    is_open &= (likelier.sum(-1) >= needed) & (likelier.sum(-1) > 0)
    new = draw(jax.vmap(jax.random.fold_in, (0, None))(keys, attempt), likelier, rows, own)
    return (
      attempt + 1,
      is_open,
      *jax.tree.map(functools.partial(jnp.where, is_open), new, (token, own)),
    )

  masses, rows = of_draws(mass_by_block(log_probs, floor)), of_draws(jnp.arange(len(log_probs)))
  needed, first = top_p * masses.sum(-1), draw(keys, masses, rows, of_draws(floor))
  return jax.lax.while_loop(lambda state: state[1].any(), redraw, (0, top_p < 1, *first))[2]
