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
  # If false, top-k and top-p are left out of the program, which then compiles in half the time.
  truncates: bool = flax.struct.field(pytree_node=False, default=True)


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
    if not choice.truncates:
      return jax.vmap(_draw_first)(keys, log_probs, everything, lanes)[0]
    has_k = jnp.any(choice.top_k > 0)
    floor = jax.lax.cond(has_k, lambda: _floor_of_top_k(log_probs, choice), lambda: everything)
    first = jax.vmap(_draw_first)(keys, log_probs, floor, lanes)
    # XLA would prepare the loop's passes even if it took none.
    redraw = functools.partial(jax.vmap(_redraw), keys, log_probs, lanes, top_p, *first)
    return jax.lax.cond((top_p < 1).any(), redraw, lambda: first[0])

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


def _draw_first(
  keys: jax.Array, log_probs: jax.Array, floor: jax.Array, lanes: Array | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
  """Draws from the tokens of `log_probs` [G, V] that lie above their lane's `floor` [G].

  Returns:
    The tokens [D], their log-probabilities, and the probability mass that each was drawn from.
  """
  rows = jnp.arange(len(keys)) if lanes is None else lanes
  masses = _mass_by_block(log_probs, floor)[rows]
  tokens, own = _draw(keys, log_probs, masses, rows, floor[rows])
  return tokens, own, masses.sum(-1)


def _redraw(
  keys: jax.Array, log_probs: jax.Array, lanes: Array | None, top_p: Array, *first: jax.Array
) -> jax.Array:
  """Returns tokens [D] within the nucleus, by rejection from the results of `_draw_first`.

  A token is outside the nucleus if the likelier ones already hold `top_p` of the mass, and the next
  is then drawn from those. So a few passes over the vocabulary do for all the rows.
  """
  rows, needed = jnp.arange(len(keys)) if lanes is None else lanes, top_p * first[2]

  def attempt(state: Any) -> Any:
    number, is_open, *drawn = state
    likelier = _mass_by_block(log_probs if lanes is None else log_probs[lanes], drawn[1])
    is_open &= (likelier.sum(-1) >= needed) & (likelier.sum(-1) > 0)
    own_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, number)
    new = _draw(own_keys, log_probs, likelier, rows, drawn[1])
    return number + 1, is_open, *map(functools.partial(jnp.where, is_open), new, drawn)

  start: Any = 0, top_p < 1, *first[:2]
  return jax.lax.while_loop(lambda state: state[1].any(), attempt, start)[2]


def _block_width(size: int) -> int:
  return 1 << math.isqrt(size).bit_length()


def _mass_by_block(log_probs: jax.Array, floor: jax.Array) -> jax.Array:
  """Returns the mass [G, blocks] of the tokens of `log_probs` [G, V] that lie above `floor` [G]."""
  (count, size), width = log_probs.shape, _block_width(log_probs.shape[1])
  probs = jnp.where(log_probs > floor[:, None], jnp.exp(log_probs), 0)
  blocks = jnp.pad(probs, ((0, 0), (0, -size % width))).reshape(count, -1, width)
  return jax.lax.optimization_barrier(blocks.sum(-1))  # Or their total would take another pass.


@functools.partial(jax.vmap, in_axes=(0, None, 0, 0, 0))
def _draw(key: jax.Array, log_probs: jax.Array, masses: jax.Array, row: Array, floor: Array) -> Any:
  """Draws a block by its mass, and then a token in it. Returns that, with its log-probability.

  That takes about 2 sqrt(V) random numbers, where a single Gumbel draw takes V.
  """
  (block_key, token_key), width = jax.random.split(key), _block_width(log_probs.shape[1])
  ids = jax.random.categorical(block_key, jnp.log(masses)) * width + jnp.arange(width)
  own = log_probs.at[row, ids].get(mode="fill", fill_value=-jnp.inf)
  index = jax.random.categorical(token_key, jnp.where(own > floor, own, -jnp.inf))
  return ids[index], own[index]
