"""From hidden states to log-probabilities, for the sampler, the policy and the reference alike."""

import functools

import jax
import jax.numpy as jnp

from rl4reason.models.layers import in_float32, project
from rl4reason.runtime.mesh import constrain, shard_count

# Tokens per device whose logits exist at one time.
CHUNK = 256

_Pair = tuple[jax.Array, jax.Array]


def log_distribution(hidden: jax.Array, head: jax.Array, temperature: jax.Array) -> jax.Array:
  """Float32 log-probabilities [batch, n, V] of hidden states [batch, n, D] under head [V, D]."""
  logits = in_float32(project, hidden, head)
  return jax.nn.log_softmax(constrain(logits, "batch", None, "vocab") / temperature)


def pick(log_probs: jax.Array, tokens: jax.Array) -> jax.Array:
  """Each token's entry. A masked sum, since a gather would collect a sharded vocabulary."""
  return jnp.where(jnp.arange(log_probs.shape[-1]) == tokens[..., None], log_probs, 0).sum(-1)


def entropy_of(log_probs: jax.Array) -> jax.Array:
  return -(jnp.exp(log_probs) * log_probs).sum(-1)


def token_logprobs(
  hidden: jax.Array,
  head: jax.Array,
  targets: jax.Array,
  mask: jax.Array,
  temperature: jax.Array,
  *,
  with_entropy: bool = False,
  chunk: int = CHUNK,
) -> _Pair:
  """Log-probabilities of `targets` [P, ...], and entropies if asked for; zero outside `mask`.

  Each device moves its masked-in tokens to the front and projects only those, `chunk` at a time.
  The backward pass forms the logits again instead of keeping them.
  """
  shards = shard_count(jax.sharding.get_abstract_mesh(), "batch")
  wanted = mask.reshape(shards, -1)
  chunk = min(chunk, wanted.shape[1])
  order = jnp.argsort(~wanted, axis=1, stable=True)
  padded = jnp.pad(order, ((0, 0), (0, -order.shape[1] % chunk)))
  outputs = _chunked(
    chunk,
    with_entropy,
    jnp.take_along_axis(hidden.reshape(*wanted.shape, -1), padded[..., None], axis=1),
    constrain(head, "vocab"),
    jnp.take_along_axis(targets.reshape(wanted.shape), padded, axis=1),
    temperature,
    -(-wanted.sum(1).max() // chunk),
  )
  back = jnp.argsort(order, axis=1)
  logprobs, entropy = (jnp.take_along_axis(x, back, axis=1).reshape(mask.shape) for x in outputs)
  return jnp.where(mask, logprobs, 0), jnp.where(mask, entropy, 0)


def _score_chunk(
  with_entropy: bool, targets: jax.Array, temperature: jax.Array, hidden: jax.Array, head: jax.Array
) -> _Pair:
  log_probs = log_distribution(hidden, head, temperature)
  picked = pick(log_probs, targets)
  return picked, entropy_of(log_probs) if with_entropy else jnp.zeros_like(picked)


def _cut(x: jax.Array, index: jax.Array, chunk: int) -> jax.Array:
  return jax.lax.dynamic_slice_in_dim(x, index * chunk, chunk, axis=1)


def _paste(x: jax.Array, part: jax.Array, index: jax.Array) -> jax.Array:
  return jax.lax.dynamic_update_slice_in_dim(x, part, index * part.shape[1], axis=1)


# JAX cannot reverse a loop whose length is data, so the backward loop is written out.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _chunked(
  chunk: int,
  with_entropy: bool,
  hidden: jax.Array,
  head: jax.Array,
  targets: jax.Array,
  temperature: jax.Array,
  count: jax.Array,
) -> _Pair:
  def step(i: jax.Array, outputs: _Pair) -> _Pair:
    part = _score_chunk(
      with_entropy, _cut(targets, i, chunk), temperature, _cut(hidden, i, chunk), head
    )
    return _paste(outputs[0], part[0], i), _paste(outputs[1], part[1], i)

  return jax.lax.fori_loop(0, count, step, (jnp.zeros(targets.shape),) * 2)


def _forward(
  chunk: int, with_entropy: bool, *inputs: jax.Array
) -> tuple[_Pair, tuple[jax.Array, ...]]:
  return _chunked(chunk, with_entropy, *inputs), inputs


def _backward(
  chunk: int, with_entropy: bool, inputs: tuple[jax.Array, ...], cotangents: _Pair
) -> tuple[jax.Array | None, ...]:
  hidden, head, targets, temperature, count = inputs

  def step(i: jax.Array, grads: _Pair) -> _Pair:
    score = functools.partial(_score_chunk, with_entropy, _cut(targets, i, chunk), temperature)
    _, pull = jax.vjp(score, _cut(hidden, i, chunk), head)
    d_hidden, d_head = pull(tuple(_cut(x, i, chunk) for x in cotangents))
    return _paste(grads[0], d_hidden, i), grads[1] + d_head

  zeros = jnp.zeros_like(hidden), jnp.zeros(head.shape, jnp.float32)
  d_hidden, d_head = jax.lax.fori_loop(0, count, step, zeros)
  return d_hidden, d_head.astype(head.dtype), None, None, None


_chunked.defvjp(_forward, _backward)
