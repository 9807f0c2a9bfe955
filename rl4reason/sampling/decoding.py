"""The sampler's device code: prefill, then a token at a time."""

import functools

import flax.struct
import jax
import jax.numpy as jnp

from rl4reason.models.attention import Cache
from rl4reason.models.decoder import Decoder, Variables, head_of, read
from rl4reason.models.logprobs import entropy_of, log_distribution, pick
from rl4reason.runtime.mesh import constrain
from rl4reason.sampling.choice import Choice, choose
from rl4reason.sampling.rollouts import Batch, Source


@flax.struct.dataclass
class Progress:
  """A batch part-way through decoding. N is the most tokens that a row may sample."""

  step: jax.Array  # []
  cache: Cache  # N slots a row
  newest: Cache  # 1 slot a row, not yet in `cache`
  last: jax.Array  # [P, G], the token to read next
  live: jax.Array  # [P, G]
  length: jax.Array  # [P, G]
  tokens: jax.Array  # [P, G, N]
  logprobs: jax.Array  # [P, G, N]
  entropy: jax.Array  # [P, G, N]


@functools.partial(jax.jit, static_argnames=("decoder", "slots"))
def prefill(
  decoder: Decoder, variables: Variables, batch: Batch, live: jax.Array, slots: int
) -> tuple[list[Cache], Progress]:
  """Reads what a group shares once, then each row's own given tokens but for its last."""
  _, shared = read(decoder, variables, batch.shared_tokens, batch.shared_source != Source.PAD)
  past = [shared]
  followed = batch.source[..., 1:] != Source.PAD
  if followed.shape[-1]:
    past.append(read(decoder, variables, batch.tokens[..., :-1], followed, past)[1])
  arch, shape = decoder.arch, (*live.shape, slots)

  def empty(slots: int) -> Cache:
    zeros = jnp.zeros((*live.shape, arch.kv_heads, slots, arch.head_width), decoder.dtype)
    return Cache(
      [zeros] * arch.layers, [zeros] * arch.layers, jnp.zeros((*live.shape, slots), bool)
    )

  return [cache.unrolled() for cache in past], _pin(
    Progress(
      step=jnp.int32(0),
      cache=empty(slots),
      newest=empty(1),
      last=jnp.take_along_axis(batch.tokens, followed.sum(-1, keepdims=True), -1)[..., 0],
      live=live,
      length=jnp.zeros(live.shape, jnp.int32),
      tokens=jnp.zeros(shape, jnp.int32),
      logprobs=jnp.zeros(shape, jnp.float32),
      entropy=jnp.zeros(shape, jnp.float32),
    )
  )


@functools.partial(jax.jit, static_argnames="decoder", donate_argnames="progress")
def decode(
  decoder: Decoder,
  variables: Variables,
  past: list[Cache],
  progress: Progress,
  until: jax.Array,
  key: jax.Array,
  group_ids: jax.Array,
  choice: Choice,
  stop_ids: jax.Array,
) -> Progress:
  """Samples with an unrolled decoder up to step `until`, or until every row has stopped.

  A token's key depends on its group's id, its row and its step alone, so neither the mesh nor
  the way that groups are batched changes what is drawn.
  """
  head = head_of(decoder, variables)
  temperature = jnp.where(choice.temperature > 0, choice.temperature, 1)

  def keys_at(step: jax.Array) -> jax.Array:
    def one(group: jax.Array, row: jax.Array) -> jax.Array:
      return functools.reduce(jax.random.fold_in, (group, row, step), key)

    rows = jnp.arange(progress.live.shape[1])
    return jax.vmap(jax.vmap(one, (None, 0)), (0, None))(group_ids, rows)

  def advance(p: Progress) -> Progress:
    # Written a step late: XLA would copy a cache that one step first reads and then writes.
    cache = p.cache.write(p.newest, jnp.maximum(p.step - 1, 0))
    hidden, newest = read(decoder, variables, p.last[..., None], p.live[..., None], [*past, cache])
    log_probs = log_distribution(hidden[:, :, 0], head, temperature)
    token = choose(log_probs, keys_at(p.step), choice)
    return _pin(
      Progress(
        step=p.step + 1,
        cache=cache,
        newest=newest,
        last=token,
        live=p.live & ~(token[..., None] == stop_ids).any(-1),
        length=p.length + p.live,
        tokens=p.tokens.at[..., p.step].set(token),
        logprobs=p.logprobs.at[..., p.step].set(pick(log_probs, token)),
        entropy=p.entropy.at[..., p.step].set(entropy_of(log_probs)),
      )
    )

  return _pin(jax.lax.while_loop(lambda p: (p.step < until) & p.live.any(), advance, progress))


def _pin(progress: Progress) -> Progress:
  """One layout before and after every call, so that feeding it back compiles nothing."""
  rows = (progress.last, progress.live, progress.length)
  columns = (progress.tokens, progress.logprobs, progress.entropy)
  by_group = (constrain(x, "batch") for x in rows + columns)
  caches = progress.cache.unrolled(), progress.newest.unrolled()
  return Progress(constrain(progress.step), *caches, *by_group)
