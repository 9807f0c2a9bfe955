"""Turns hidden states into log-probabilities, for the sampler, the policy and the reference alike.

Axis letters are those of `devices/arrays.py`.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from rl4reason.devices.mesh import constrain, shard_count
from rl4reason.models.precision import as_bits, from_bits
from rl4reason.models.products import matmul, outer_sum, project

_Pair = tuple[jax.Array, jax.Array]


COPIES_OF_LOGITS = 4  # That are alive at once, in the loss or in the sampler.
_MASKED_LOGIT = -1e9  # Finite, so that a probability of zero adds 0 to an entropy, not NaN.


class LogitChunks(NamedTuple):
  """How much of a micro-batch's logits a device forms at one time."""

  tokens: int
  vocabulary: int | None  # None is all of it.


def logit_chunks(mesh: Mesh) -> LogitChunks:
  """Returns the chunk sizes for the mesh's devices. On a CPU, a chunk fits in the cache."""
  is_cpu = mesh.devices.flat[0].platform == "cpu"
  return LogitChunks(256, 2048) if is_cpu else LogitChunks(1024, None)


def log_distribution(
  hidden: jax.Array, head: jax.Array, temperature: jax.Array, known: int | None = None
) -> jax.Array:
  """Computes the log-probability of every token in the vocabulary.

  Args:
    hidden: hidden states [B, T, D], or one for each row, [B, G, D].
    head: the output projection [V, D].
    temperature: divides the logits. It is a scalar, or [B, G, 1].
    known: if given, ids from this one up only pad the vocabulary, and get a probability of zero.

  Returns:
    Float32 log-probabilities [B, T, V] or [B, G, V].
  """
  return jax.nn.log_softmax(_logits(hidden, head, temperature, known))


def _logits(
  hidden: jax.Array, head: jax.Array, temperature: jax.Array, known: int | None, first_id: Any = 0
) -> jax.Array:
  """Returns float32 logits. `head` may be a slice of the vocabulary that starts at `first_id`."""
  logits = constrain(project(hidden, head, jnp.float32), "batch", None, "vocab") * (1 / temperature)
  if known is None:
    return logits
  return jnp.where(first_id + jnp.arange(len(head)) < known, logits, _MASKED_LOGIT)


def pick(log_probs: jax.Array, tokens: jax.Array) -> jax.Array:
  """Returns the entries [...] of `log_probs` [..., V] at the ids `tokens` [...]."""
  if shard_count(jax.sharding.get_abstract_mesh(), "vocab") == 1:
    return jnp.take_along_axis(log_probs, tokens[..., None], -1)[..., 0]
  # A gather would collect the whole vocabulary on every device.
  return jnp.where(jnp.arange(log_probs.shape[-1]) == tokens[..., None], log_probs, 0).sum(-1)


def entropy_of(log_probs: jax.Array) -> jax.Array:
  """Returns the entropies [...], in nats, of the distributions `log_probs` [..., V]."""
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
  """Computes the log-probabilities of target tokens, without holding all the logits at once.

  Each data shard moves the tokens that `mask` selects to the front, and projects only those, a
  chunk at a time. The backward pass recomputes the logits instead of storing them.

  Args:
    hidden: hidden states [B, ..., D].
    head: the output projection [V, D].
    targets: the id [B, ...] that each hidden state predicts.
    mask: [B, ...], true for the tokens to score.
    temperature: a scalar that divides the logits.
    with_entropy: whether to compute the entropies, which are otherwise zero.
    chunk: how many tokens of a shard are projected at a time.
    vocab_chunk_size: if given, the vocabulary too is taken in equal parts of at least this size.
      It has no effect if the mesh shards the vocabulary.
    known: as in `log_distribution`.

  Returns:
    The log-probabilities and the entropies, each [B, ...] and zero outside `mask`.
  """
  mesh = jax.sharding.get_abstract_mesh()
  shards = shard_count(mesh, "batch")
  max_parts = len(head) // vocab_chunk_size if vocab_chunk_size else 1
  parts = max(n for n in range(1, max(max_parts, 1) + 1) if len(head) % n == 0)
  parts = parts if shard_count(mesh, "vocab") == 1 else 1
  shard_mask = mask.reshape(shards, -1)
  chunk = min(chunk, shard_mask.shape[1])
  order = jnp.argsort(~shard_mask, axis=1, stable=True)
  padded = jnp.pad(order, ((0, 0), (0, -order.shape[1] % chunk)))
  outputs = _chunked(
    chunk,
    with_entropy,
    known,
    jnp.take_along_axis(hidden.reshape(*shard_mask.shape, -1), padded[..., None], axis=1),
    constrain(head.reshape(parts, -1, head.shape[1]), None, "vocab"),
    jnp.take_along_axis(targets.reshape(shard_mask.shape), padded, axis=1),
    temperature,
    -(-shard_mask.sum(1).max() // chunk),
  )
  inverse_order = jnp.argsort(order, axis=1)
  logprobs, entropy = (
    jnp.take_along_axis(x, inverse_order, axis=1).reshape(mask.shape) for x in outputs
  )
  return jnp.where(mask, logprobs, 0), jnp.where(mask, entropy, 0)


def _get_chunk(x: jax.Array, index: jax.Array, chunk: int) -> jax.Array:
  return from_bits(jax.lax.dynamic_slice_in_dim(x, index * chunk, chunk, axis=1))


def _set_chunk(x: jax.Array, part: jax.Array, index: jax.Array) -> jax.Array:
  return jax.lax.dynamic_update_slice_in_dim(x, part, index * part.shape[1], axis=1)


def _forward(
  chunk: int, with_entropy: bool, known: int | None, *inputs: jax.Array
) -> tuple[_Pair, Any]:
  """Returns the log-probabilities and entropies, and the residuals for `_backward`.

  `inputs` are the hidden states [B, T, D], the head [parts, V / parts, D], the targets [B, T], the
  temperature, and the number of chunks that hold selected tokens. Here B is the data shards.
  """
  hidden, heads, targets, temperature, num_chunks = map(as_bits, inputs)
  parts, part_size, _ = heads.shape

  def step(i: jax.Array, outputs: list[jax.Array]) -> list[jax.Array]:
    def vocab_part(n: jax.Array) -> tuple[jax.Array, ...]:
      head = from_bits(heads[n])
      logits = _logits(_get_chunk(hidden, i, chunk), head, temperature, known, n * part_size)
      log_z = jax.nn.logsumexp(logits, -1)
      target = _get_chunk(targets, i, chunk) - n * part_size
      picked = jnp.where((target >= 0) & (target < part_size), pick(logits, target % part_size), 0)
      return picked, entropy_of(logits - log_z[..., None]), log_z

    picked, entropies, part_log_z = jax.lax.map(vocab_part, jnp.arange(parts))
    log_z = jax.nn.logsumexp(part_log_z, 0)
    entropy = jnp.zeros_like(log_z)
    if with_entropy:
      # The chain rule: the entropy of the choice of a part, plus the mean entropy within a part.
      log_shares = part_log_z - log_z
      entropy = (jnp.exp(log_shares) * (entropies - log_shares)).sum(0)
    results = picked.sum(0) - log_z, entropy, log_z
    return [_set_chunk(x, part, i) for x, part in zip(outputs, results, strict=True)]

  picked, entropy, log_z = jax.lax.fori_loop(0, num_chunks, step, [jnp.zeros(targets.shape)] * 3)
  return (picked, entropy), (inputs, entropy, log_z)


def _backward(
  chunk: int, with_entropy: bool, known: int | None, residuals: Any, cotangents: _Pair
) -> Any:
  """Returns the gradients of the hidden states and the head, recomputing each chunk's logits."""
  (hidden, heads, targets, temperature, num_chunks), *per_token = residuals
  (parts, part_size, width), dtype = heads.shape, hidden.dtype
  hidden, heads = as_bits(hidden), as_bits(heads)

  def vocab_part(d_hidden: jax.Array, n: jax.Array) -> _Pair:
    head_bits = heads[n]

    def step(i: jax.Array, grads: _Pair) -> _Pair:
      target, entropy, log_z, d_picked, d_entropy = (
        _get_chunk(x, i, chunk)[..., None] for x in (targets, *per_token, *cotangents)
      )
      states, head = _get_chunk(hidden, i, chunk), from_bits(head_bits)
      log_probs = _logits(states, head, temperature, known, n * part_size) - log_z
      d_logits = d_picked * ((n * part_size + jnp.arange(part_size) == target) - jnp.exp(log_probs))
      if with_entropy:
        d_logits -= d_entropy * jnp.exp(log_probs) * (log_probs + entropy)
      d_logits = (d_logits * (1 / temperature)).astype(head.dtype)
      d_logits = d_logits.reshape(-1, part_size)
      d_states = _get_chunk(grads[0], i, chunk) + matmul(d_logits, head).reshape(states.shape)
      d_head = grads[1] + outer_sum(states.reshape(-1, width), d_logits)
      return _set_chunk(grads[0], d_states, i), d_head

    zeros = constrain(jnp.zeros((width, part_size)), None, "vocab")
    d_hidden, d_head = jax.lax.fori_loop(0, num_chunks, step, (d_hidden, zeros))
    return d_hidden, as_bits(jax.lax.optimization_barrier(d_head.T).astype(dtype))

  d_hidden, d_heads = jax.lax.scan(vocab_part, jnp.zeros(hidden.shape), jnp.arange(parts))
  return d_hidden.astype(dtype), from_bits(d_heads), None, None, None


# JAX cannot take the gradient of a loop with a traced length, so the backward pass is written out.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _chunked(chunk: int, with_entropy: bool, known: int | None, *inputs: jax.Array) -> _Pair:
  return _forward(chunk, with_entropy, known, *inputs)[0]


_chunked.defvjp(_forward, _backward)
