"""The sampler's device code: prefill, then a token at a time.

Each is a program for every layer, after one that starts it; a step ends with one that draws. A scan
over the layers would copy their weights and caches out of their stacks for every token, and one
program for all of them takes too long to compile for every shape that a batch goes through.

Axes: B data shards, each with N rows; T tokens of a pack; S slots of a cache; K, H as in attention.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp

from rl4reason.models.attention import Cache, Pair, View
from rl4reason.models.decoder import Block, Decoder, Variables, head_of
from rl4reason.models.layers import rotary_tables
from rl4reason.models.logprobs import entropy_of, log_distribution, pick
from rl4reason.models.packed.prefix_tree import PrefixTreeMask
from rl4reason.models.unrolling import Part
from rl4reason.models.vision.encoder import Tiles
from rl4reason.models.vision.inputs import encode_images, with_images
from rl4reason.runtime.arrays import Array
from rl4reason.runtime.compiling import compiled
from rl4reason.runtime.mesh import constrain
from rl4reason.sampling.choice import Choice, choose


@flax.struct.dataclass
class Rows:
  last: Array  # [B, N], the token to read next
  live: Array  # [B, N]
  numbers: Array  # [B, N, 2], that of the row's group, and its place in the group
  script: Array  # [B, N, S], tokens to take instead of drawing, or -1; step s reads place s mod S
  before: Array  # [B, N], the tokens that a row has gained in earlier turns
  shift: Array  # [B, N], its position less its length, which images can lower


@flax.struct.dataclass
class Rules:
  key: Array  # [2], a key's data
  choice: Choice
  stop_ids: Array  # [stop tokens]


@flax.struct.dataclass
class Given:
  """Where the tokens lie that a batch starts from."""

  prefix_tree: PrefixTreeMask
  places: Sequence[Array]  # For each level of the caches, [B, G, S]
  owners: Array  # [B, T], the row of each token, if none is shared


@flax.struct.dataclass
class Unread:
  """Packs, with G = 1, or replies. Arrays are [B, G, T]."""

  tokens: Array  # [B, G, T]
  positions: Array  # [B, G, T], or [B, G, T, A]
  places: Array | None = None  # [B, G, T], of image tokens in `seen`
  seen: jax.Array | None = None  # [B, I x J, D], what `encode_tiles` gave


@flax.struct.dataclass
class Context:
  """What every layer of a step is told."""

  views: list[View]  # Of the shared caches, then of the rows' own.
  rotary: Pair
  slot: jax.Array  # []
  seats: jax.Array  # [B, N], the place that each row had before any was dropped


@flax.struct.dataclass
class Drawn:
  """A step's tokens, whole on every device. All arrays are [B, N]."""

  tokens: Array  # [B, N]
  logprobs: Array  # [B, N]
  entropy: Array  # [B, N]
  real: Array  # [B, N], whether the row was live


@compiled(static_argnums=0)
def encode_tiles(decoder: Decoder, outside: Part, tiles: Tiles) -> jax.Array:
  return _by_row(outside.run(functools.partial(encode_images, decoder), tiles))


@compiled(static_argnums=0)
def begin_reading(decoder: Decoder, outside: Part, unread: Unread) -> tuple[jax.Array, Pair]:
  """The embeddings [B, G, T, D] of given tokens, and their rotary tables."""
  x = _embed(decoder, outside, unread.tokens)
  if unread.seen is not None:
    assert unread.places is not None
    x = with_images(x, unread.seen, unread.places)
  return _by_row((x, rotary_tables(unread.positions, decoder.arch)))


@compiled(static_argnums=0, fused_sums=True)
def prefill_layer(
  block: Block, layer: Part, x: jax.Array, rotary: Pair, given: Given
) -> tuple[jax.Array, list[Pair]]:
  """The layer's output, and for each level its keys and values [B, G, K, S, H]."""

  def gather(packs: jax.Array, places: Array) -> jax.Array:
    return _by_row_and_head(jax.vmap(lambda x, at: x[0][:, at].swapaxes(0, 1))(packs, places))

  inputs: Any = x, [], given.prefix_tree, rotary
  x, (keys, values) = layer.run(block.apply, *inputs, owners=given.owners[:, None])
  return _by_row(x), [(gather(keys, at), gather(values, at)) for at in given.places]


@compiled(static_argnums=2)
def resize(cache: Pair, kept: jax.Array, slots: int) -> Pair:
  """The rows `kept` [B, N'] of a layer's keys and values, with room for `slots` tokens."""

  def one(x: jax.Array) -> jax.Array:
    x = jax.vmap(lambda x, rows: x[rows])(x, kept)
    return _by_row_and_head(jnp.pad(x, [(0, 0)] * 3 + [(0, slots - x.shape[3]), (0, 0)]))

  return one(cache[0]), one(cache[1])


@compiled()
def compact(cache: Pair, kept: jax.Array, slots: jax.Array) -> Pair:
  """The rows `kept` [B, N'] of a layer's keys and values, and of each its `slots` [B, N', S']."""

  def one(x: jax.Array) -> jax.Array:
    of_row = jax.vmap(lambda x, row, at: x[row][:, at], (None, 0, 0))
    return _by_row_and_head(jax.vmap(of_row)(x, kept, slots))

  return one(cache[0]), one(cache[1])


@compiled(static_argnums=0)
def begin_part(
  size: int, read: Any, start: jax.Array, masks: list[Cache], seats: jax.Array, slot: jax.Array
) -> tuple[jax.Array, Context]:
  """As `begin_step`, for `size` tokens from `start` of what `begin_reading` gave."""
  x, rotary = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size, 2), read)
  *shared, own = masks
  written = jnp.arange(own.mask.shape[-1]) <= slot + jnp.arange(size)[:, None]
  views = [*(cache.view() for cache in shared), (own.mask[:, :, None] & written, None)]
  x, views, rotary = _by_row((x, views, rotary))
  return x, Context(views, rotary, constrain(slot), _by_row(seats))


@compiled(static_argnums=0)
def begin_step(
  decoder: Decoder, outside: Part, masks: list[Cache], seats: jax.Array, rows: Rows, slot: jax.Array
) -> tuple[jax.Array, Context]:
  """The embeddings of the rows' last tokens, which go in `slot` of their own caches.

  `masks` are the caches without keys or values. The last also covers the slots yet to be written.
  """
  *shared, own = masks
  own = dataclasses.replace(own, mask=own.mask & (jnp.arange(own.mask.shape[-1]) <= slot))
  positions: Any = sum(cache.mask.sum(-1, keepdims=True) for cache in (*shared, own)) - 1
  x = _embed(decoder, outside, rows.last[..., None])
  rotary = rotary_tables(decoder.on_every_axis(positions + rows.shift[..., None]), decoder.arch)
  x, views, rotary = _by_row((x, [cache.view() for cache in (*shared, own)], rotary))
  return x, Context(views, rotary, constrain(slot), _by_row(seats))


@compiled(static_argnums=0, donate_argnums=4, fused_sums=True)
def run_layer(
  block: Block, layer: Part, x: jax.Array, shared: list[Pair], own: Pair, context: Context
) -> tuple[jax.Array, Pair]:
  """The layer's output, and the rows' own keys and values with the new tokens'."""
  inputs = x, [*shared, own], context.views, context.rotary
  apply = functools.partial(block.apply, slot=context.slot)
  x, own = layer.run(apply, *inputs, owners=context.seats[..., None])
  return _by_row(x), jax.tree.map(_by_row_and_head, own)


@compiled(static_argnums=0)
def end_step(
  decoder: Decoder, outside: Part, x: jax.Array, rows: Rows, rules: Rules, step: jax.Array
) -> tuple[Rows, Drawn]:
  """Draws each row's next token.

  Its key depends on the row's numbers and the step alone, so neither the mesh nor the way that rows
  are batched changes what is drawn.
  """

  def key_of(numbers: Array, before: Array) -> jax.Array:
    key = jax.random.wrap_key_data(jnp.asarray(rules.key))
    return functools.reduce(jax.random.fold_in, (*numbers, before + step), key)

  def distribution(variables: Variables, x: jax.Array) -> jax.Array:
    hidden: Any = decoder.apply(variables, x[:, :, 0], method=Decoder.normalise)
    temperature = jnp.where(rules.choice.temperature > 0, rules.choice.temperature, 1)
    return log_distribution(
      hidden, head_of(decoder, variables), temperature, decoder.arch.known_tokens
    )

  log_probs = outside.run(distribution, x)
  token = choose(log_probs, jax.vmap(jax.vmap(key_of))(rows.numbers, rows.before), rules.choice)
  scripted = rows.script[..., step % rows.script.shape[-1]]
  token = jnp.where(scripted < 0, token, scripted)
  drawn = Drawn(token, pick(log_probs, token), entropy_of(log_probs), rows.live)
  live = rows.live & ~(token[..., None] == rules.stop_ids).any(-1)
  return _by_row(dataclasses.replace(rows, last=token, live=live)), jax.tree.map(constrain, drawn)


def _embed(decoder: Decoder, outside: Part, tokens: Array) -> jax.Array:
  return outside.run(functools.partial(decoder.apply, method=Decoder.embed), tokens)


def _by_row(tree: Any) -> Any:
  return jax.tree.map(lambda x: constrain(x, "batch"), tree)


def _by_row_and_head(layer: jax.Array) -> jax.Array:
  return constrain(layer, "batch", None, "heads")
