"""The sampler's device code: prefill, then a token at a time.

A step is a program for each layer, between one that starts it and one that draws. A scan over the
layers would copy their weights and caches out of their stacks for every token, and one program for
all of them takes too long to compile for every shape that a batch goes through.

Axes: B data shards, each with N rows; L layers; S slots of a cache; K and H as in attention.
"""

import dataclasses
import functools
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp

from rl4reason.models.attention import Cache, Pair, View
from rl4reason.models.decoder import Block, Decoder, Variables, head_of, read
from rl4reason.models.layers import rotary_tables
from rl4reason.models.logprobs import entropy_of, log_distribution, pick
from rl4reason.models.packed.forest import Forest
from rl4reason.runtime.compiling import compiled
from rl4reason.runtime.mesh import constrain
from rl4reason.sampling.choice import Choice, choose


@flax.struct.dataclass
class Rows:
  last: Any  # [B, N], the token to read next
  live: Any  # [B, N]
  numbers: Any  # [B, N, 2], that of the row's group, and its place in the group
  script: Any  # [B, N, S], tokens to take instead of drawing, or -1; step s reads place s mod S


@flax.struct.dataclass
class Rules:
  key: Any  # A key's data.
  choice: Choice
  stop_ids: Any


@flax.struct.dataclass
class Context:
  """What every layer of a step is told."""

  views: list[View]  # Of the shared caches, then of the rows' own.
  rotary: Pair
  slot: Any


@flax.struct.dataclass
class Drawn:
  """A step's tokens, whole on every device. All arrays are [B, N]."""

  tokens: Any
  logprobs: Any
  entropy: Any
  real: Any  # Whether the row was live.


@compiled(static_argnums=0)
def prefill(
  decoder: Decoder, variables: Variables, tokens: jax.Array, forest: Forest, places: list[jax.Array]
) -> list[Pair]:
  """Reads packs [B, T]. Each of `places` [B, G, S] gets keys and values [L, B, G, K, S, H]."""
  cache = read(decoder, variables, tokens[:, None], forest)[1]

  def gather(stack: jax.Array, places: jax.Array) -> jax.Array:
    def one(pack: jax.Array, places: jax.Array) -> jax.Array:
      return jnp.moveaxis(pack[:, 0][:, :, places], 2, 1)

    return constrain(jax.vmap(one, (1, 0), 1)(stack, places), None, "batch", None, "heads")

  return [(gather(cache.keys, x), gather(cache.values, x)) for x in places]


@compiled()
def layer_of(stacks: list[Pair], layer: jax.Array) -> list[Pair]:
  """One layer of what `prefill` returned."""
  return jax.tree.map(lambda x: _by_row_and_head(x[layer]), stacks)


@compiled(static_argnums=2)
def resize(cache: Pair, kept: jax.Array, slots: int) -> Pair:
  """The rows `kept` [B, N'] of a layer's keys and values, with room for `slots` tokens."""

  def one(x: jax.Array) -> jax.Array:
    x = jax.vmap(lambda x, rows: x[rows])(x, kept)
    return _by_row_and_head(jnp.pad(x, [(0, 0)] * 3 + [(0, slots - x.shape[3]), (0, 0)]))

  return one(cache[0]), one(cache[1])


@compiled(static_argnums=0)
def begin_step(
  decoder: Decoder, variables: Variables, masks: list[Cache], rows: Rows, slot: jax.Array
) -> tuple[jax.Array, Context]:
  """The embeddings of the rows' last tokens, which go in `slot` of their own caches.

  `masks` are the caches without keys or values. The last also covers the slots yet to be written.
  """
  *shared, own = masks
  own = dataclasses.replace(own, mask=own.mask & (jnp.arange(own.mask.shape[-1]) <= slot))
  positions: Any = sum(cache.mask.sum(-1, keepdims=True) for cache in (*shared, own)) - 1
  x: Any = decoder.apply(variables, rows.last[..., None], method=Decoder.embed)
  rotary = rotary_tables(decoder.on_every_axis(positions), decoder.arch)
  x, views, rotary = _by_row((x, [cache.view() for cache in (*shared, own)], rotary))
  return x, Context(views, rotary, constrain(slot))


@compiled(static_argnums=0, donate_argnums=4, fused_sums=True)
def run_layer(
  block: Block, variables: Variables, x: jax.Array, shared: list[Pair], own: Pair, context: Context
) -> tuple[jax.Array, Pair]:
  """The layer's output, and the rows' own keys and values with the new token's."""
  outputs: Any = block.apply(
    variables, x, [*shared, own], context.views, context.rotary, context.slot
  )
  return outputs[0], jax.tree.map(_by_row_and_head, outputs[1])


@compiled(static_argnums=0)
def end_step(
  decoder: Decoder, variables: Variables, x: jax.Array, rows: Rows, rules: Rules, step: jax.Array
) -> tuple[Rows, Drawn]:
  """Draws each row's next token.

  Its key depends on the row's numbers and the step alone, so neither the mesh nor the way that rows
  are batched changes what is drawn.
  """

  def key_of(numbers: jax.Array) -> jax.Array:
    key = jax.random.wrap_key_data(rules.key)
    return functools.reduce(jax.random.fold_in, (*numbers, step), key)

  hidden: Any = decoder.apply(variables, x[:, :, 0], method=Decoder.normalise)
  temperature = jnp.where(rules.choice.temperature > 0, rules.choice.temperature, 1)
  log_probs = log_distribution(hidden, head_of(decoder, variables), temperature)
  token = choose(log_probs, jax.vmap(jax.vmap(key_of))(rows.numbers), rules.choice)
  scripted = rows.script[..., step % rows.script.shape[-1]]
  token = jnp.where(scripted < 0, token, scripted)
  drawn = Drawn(token, pick(log_probs, token), entropy_of(log_probs), rows.live)
  live = rows.live & ~(token[..., None] == rules.stop_ids).any(-1)
  return _by_row(dataclasses.replace(rows, last=token, live=live)), jax.tree.map(constrain, drawn)


def _by_row(tree: Any) -> Any:
  return jax.tree.map(lambda x: constrain(x, "batch"), tree)


def _by_row_and_head(layer: jax.Array) -> jax.Array:
  return constrain(layer, "batch", None, "heads")
