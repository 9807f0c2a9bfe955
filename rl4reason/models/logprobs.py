"""From hidden states to log-probabilities, for the sampler, the policy and the reference alike."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from rl4reason.models.cpu_ops import in_float32, outer_sum, project
from rl4reason.runtime.mesh import constrain, shard_count

_Pair = tuple[jax.Array, jax.Array]


_IMPOSSIBLE = -1e9  # Finite, so that a probability of zero adds zero to an entropy.


def log_distribution(
  hidden: jax.Array, head: jax.Array, temperature: jax.Array, known: int | None = None
) -> jax.Array:
  """Returns float32 log-probabilities [batch, n, V] of states [batch, n, D] under head [V, D].

  Ids from `known` up have no token, and get a probability of zero.
  """
  return jax.nn.log_softmax(_logits(hidden, head, temperature, known))


def _logits(
  hidden: jax.Array, head: jax.Array, temperature: jax.Array, known: int | None, first: Any = 0
) -> jax.Array:
  """`head` may be a part of the vocabulary, which starts at the id `first`."""
  logits = constrain(in_float32(project, hidden, head), "batch", None, "vocab") * (1 / temperature)
  if known is None:
    return logits
  return jnp.where(first + jnp.arange(len(head)) < known, logits, _IMPOSSIBLE)


def pick(log_probs: jax.Array, tokens: jax.Array) -> jax.Array:
  """Each token's entry."""
  if shard_count(jax.sharding.get_abstract_mesh(), "vocab") == 1:
    return jnp.take_along_axis(log_probs, tokens[..., None], -1)[..., 0]
  # A gather would collect the whole vocabulary on every device.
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
  chunk: int,
  vocab_chunk_size: int | None = None,
  known: int | None = None,
) -> _Pair:
  """Log-probabilities of `targets` [P, ...], and entropies if asked for; zero outside `mask`.

  Each device moves its masked-in tokens to the front and projects only those, `chunk` at a time.
  It also takes the vocabulary in equal parts of about `vocab_chunk_size`, if the mesh leaves that
  whole. The backward pass forms the logits again instead of keeping them. `known` is as in
  `log_distribution`.
  """
  mesh = jax.sharding.get_abstract_mesh()
  shards, most = (
    shard_count(mesh, "batch"),
    len(head) // vocab_chunk_size if vocab_chunk_size else 1,
  )
  parts = max(n for n in range(1, max(most, 1) + 1) if len(head) % n == 0)
  parts = parts if shard_count(mesh, "vocab") == 1 else 1
  wanted = mask.reshape(shards, -1)
  chunk = min(chunk, wanted.shape[1])
  order = jnp.argsort(~wanted, axis=1, stable=True)
  padded = jnp.pad(order, ((0, 0), (0, -order.shape[1] % chunk)))
  outputs = _chunked(
    chunk,
    with_entropy,
    known,
    jnp.take_along_axis(hidden.reshape(*wanted.shape, -1), padded[..., None], axis=1),
    constrain(head.reshape(parts, -1, head.shape[1]), None, "vocab"),
    jnp.take_along_axis(targets.reshape(wanted.shape), padded, axis=1),
    temperature,
    -(-wanted.sum(1).max() // chunk),
  )
  back = jnp.argsort(order, axis=1)
  logprobs, entropy = (jnp.take_along_axis(x, back, axis=1).reshape(mask.shape) for x in outputs)
  return jnp.where(mask, logprobs, 0), jnp.where(mask, entropy, 0)


def _cut(x: jax.Array, index: jax.Array, chunk: int) -> jax.Array:
  return jax.lax.dynamic_slice_in_dim(x, index * chunk, chunk, axis=1)


def _paste(x: jax.Array, part: jax.Array, index: jax.Array) -> jax.Array:
  return jax.lax.dynamic_update_slice_in_dim(x, part, index * part.shape[1], axis=1)


def _forward(
  chunk: int, with_entropy: bool, known: int | None, *inputs: jax.Array
) -> tuple[_Pair, Any]:
  hidden, heads, targets, temperature, count = inputs
  parts, part_size, _ = heads.shape

  def step(i: jax.Array, outputs: list[jax.Array]) -> list[jax.Array]:
    def of_part(n: jax.Array) -> tuple[jax.Array, ...]:
      logits = _logits(_cut(hidden, i, chunk), heads[n], temperature, known, n * part_size)
      log_total = jax.nn.logsumexp(logits, -1)
      target = _cut(targets, i, chunk) - n * part_size
      picked = jnp.where((target >= 0) & (target < part_size), pick(logits, target % part_size), 0)
      return picked, entropy_of(logits - log_total[..., None]), log_total

    picked, entropies, log_totals = jax.lax.map(of_part, jnp.arange(parts))
    log_total = jax.nn.logsumexp(log_totals, 0)
    entropy = jnp.zeros_like(log_total)
    if with_entropy:  # That of choosing a part, plus that of choosing within it.
      log_shares = log_totals - log_total
      entropy = (jnp.exp(log_shares) * (entropies - log_shares)).sum(0)
    found = picked.sum(0) - log_total, entropy, log_total
    return [_paste(x, part, i) for x, part in zip(outputs, found, strict=True)]

  picked, entropy, log_total = jax.lax.fori_loop(0, count, step, [jnp.zeros(targets.shape)] * 3)
  return (picked, entropy), (inputs, entropy, log_total)


def _backward(
  chunk: int, with_entropy: bool, known: int | None, residuals: Any, cotangents: _Pair
) -> Any:
  (hidden, heads, targets, temperature, count), *per_token = residuals
  parts, part_size, width = heads.shape

  def of_part(d_hidden: jax.Array, n: jax.Array) -> _Pair:
    head = heads[n]

    def step(i: jax.Array, grads: _Pair) -> _Pair:
      target, entropy, log_total, d_picked, d_entropy = (
        _cut(x, i, chunk)[..., None] for x in (targets, *per_token, *cotangents)
      )
      states = _cut(hidden, i, chunk)
      log_probs = _logits(states, head, temperature, known, n * part_size) - log_total
      d_logits = d_picked * ((n * part_size + jnp.arange(part_size) == target) - jnp.exp(log_probs))
      if with_entropy:
        d_logits -= d_entropy * jnp.exp(log_probs) * (log_probs + entropy)
      d_logits = (d_logits * (1 / temperature)).astype(head.dtype)
      d_states = _cut(grads[0], i, chunk) + d_logits @ head
      return _paste(grads[0], d_states, i), grads[1] + outer_sum(states, d_logits)

    zeros = constrain(jnp.zeros((width, part_size)), None, "vocab")
    d_hidden, d_head = jax.lax.fori_loop(0, count, step, (d_hidden, zeros))
    return d_hidden, d_head.T.astype(head.dtype)

  d_hidden, d_heads = jax.lax.scan(of_part, jnp.zeros(hidden.shape), jnp.arange(parts))
  return d_hidden.astype(hidden.dtype), d_heads, None, None, None


# JAX cannot reverse a loop whose length is data, so the backward loop is written out.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _chunked(chunk: int, with_entropy: bool, known: int | None, *inputs: jax.Array) -> _Pair:
  return _forward(chunk, with_entropy, known, *inputs)[0]


_chunked.defvjp(_forward, _backward)
