"""Choosing the next token: greedy or at a temperature, with top-k and top-p, without a sort."""

import math
from collections.abc import Callable

import flax.struct
import jax
import jax.numpy as jnp

from rl4reason.devices.arrays import Array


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
    own = jnp.broadcast_to(jnp.arange(shape[1]), shape) if lanes is None else lanes
    return jax.vmap(_draw)(keys, truncate(jnp.exp(log_probs), choice), own)

  def with_greedy() -> jax.Array:
    is_own = by_draw(jnp.broadcast_to(is_sampled, log_probs.shape[:2]), lanes)
    return jnp.where(is_own, sampled, by_draw(log_probs.argmax(-1), lanes))

  sampled = jax.lax.cond(is_sampled.any(), sample, lambda: jnp.zeros(shape, jnp.int32))
  return jax.lax.cond(is_sampled.all(), lambda: sampled, with_greedy)


def by_draw(x: jax.Array, lanes: Array | None) -> jax.Array:
  """Returns the entries [B, D, ...] of `x` [B, G, ...] at each draw's lane."""
  return x if lanes is None else jax.vmap(lambda x, own: x[own])(x, lanes)


def truncate(probs: jax.Array, choice: Choice) -> jax.Array:
  """Zeroes all but the top k, then all but the fewest that hold top-p of the rest. Ties stay."""
  has_k, has_p = jnp.asarray(choice.top_k > 0), jnp.asarray(choice.top_p < 1)

  def top_k(p: jax.Array) -> jax.Array:
    return _keep_largest(p, lambda kept: has_k & ((kept > 0).sum(-1) >= choice.top_k))

  def top_p(p: jax.Array) -> jax.Array:
    needed = choice.top_p * p.sum(-1)
    return _keep_largest(p, lambda kept: has_p & (kept.sum(-1) >= needed))

  probs = jax.lax.cond(has_k.any(), top_k, lambda p: p, probs)
  return jax.lax.cond(has_p.any(), top_p, lambda p: p, probs)


def _keep_largest(probs: jax.Array, enough: Callable[[jax.Array], jax.Array]) -> jax.Array:
  """Zeroes the `probs` below the highest threshold that still leaves `enough` of them.

  Non-negative floats order as their bits do, so the threshold is found exactly, a bit at a time.
  """
  bits = jax.lax.bitcast_convert_type(probs, jnp.int32)

  def kept(threshold: jax.Array) -> jax.Array:
    return jnp.where(bits >= threshold[..., None], probs, 0)

  def try_bit(i: jax.Array, threshold: jax.Array) -> jax.Array:
    raised = threshold | (1 << (29 - i))  # No probability reaches 2.0, which is bit 30.
    return jnp.where(enough(kept(raised)), raised, threshold)

  return kept(jax.lax.fori_loop(0, 30, try_bit, jnp.zeros(probs.shape[:-1], jnp.int32)))


def _draw(keys: jax.Array, probs: jax.Array, lanes: Array) -> jax.Array:
  """Draws from unnormalised `probs` [G, V], by choosing a block of tokens and then a token in it.

  That takes about 2 sqrt(V) random numbers, where a single Gumbel draw takes V.
  """
  width = 1 << math.isqrt(probs.shape[-1]).bit_length()
  blocks = jnp.pad(probs, ((0, 0), (0, -probs.shape[-1] % width))).reshape(len(probs), -1, width)
  sums = jnp.log(blocks.sum(-1))

  def one(key: jax.Array, lane: Array) -> jax.Array:
    block_key, token_key = jax.random.split(key)
    block = jax.random.categorical(block_key, sums[lane])
    return block * width + jax.random.categorical(token_key, jnp.log(blocks[lane, block]))

  return jax.vmap(one)(keys, lanes)
