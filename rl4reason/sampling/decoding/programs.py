"""The sampler's device code: a prefill of given tokens, and a chunk of decoding steps.

Both are written once, as calls to a few small functions. `prefill` and `decode` compile all the
calls into one program, with the layers unrolled, since a scan over them would copy the cache. The
`_by_layer` forms make the calls from Python. Axis letters are those of `devices/arrays.py`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from rl4reason.devices.arrays import Array
from rl4reason.devices.compiling import Compiled, compiled
from rl4reason.devices.mesh import constrain
from rl4reason.models.attention.cached import Pair
from rl4reason.models.attention.paged import POOL_AXES, PagedView, Pool
from rl4reason.models.decoder import Block, Decoder, Variables, head_of, with_deep_features
from rl4reason.models.layers.experts import ROUTING
from rl4reason.models.logprobs import entropy_of, log_distribution, pick
from rl4reason.models.vision.encoder import Tiles
from rl4reason.models.vision.inputs import encode_images, with_images
from rl4reason.sampling.decoding.choice import Choice, by_draw, choose
from rl4reason.sampling.decoding.weights import Part, SamplerWeights

_Call = Callable[..., Any]  # Takes a `Compiled` and its arguments.


@flax.struct.dataclass
class PrefillInputs:
  """G blocks of T given tokens. The tokens of a block are consecutive ones of one row."""

  tokens: Array  # [B, G, T]
  positions: Array  # [B, G, T], or [B, G, T, A]
  image_index: Array | None  # [B, G, T], into the output of `encode_tiles`; -1 for text
  adapters: Array  # [B, G]


@flax.struct.dataclass
class DecodeInputs:
  """The G lanes and D draws of a chunk at its first step; see `lanes.py`. Usually each is a row."""

  positions: Array  # [B, G], of the token that the lane reads first
  adapters: Array  # [B, G]
  choice: Choice
  keys: Array  # [B, D, 2], the data of the random key of the row's request
  counters: Array  # [B, D, 3], the group's number, the row's, and how many tokens it has gained
  script: Array  # [B, D, steps], tokens to take instead of drawing, or -1
  stop_ids: Array  # [B, D, stop tokens], or -1


@flax.struct.dataclass
class DecodeState:
  """What a chunk has drawn so far."""

  last: Array  # [B, G], the token to read next
  limit: Array  # [B, D], the steps that a row takes. A stop token lowers it.
  tokens: Array  # [B, D, steps]
  logprobs: Array  # [B, D, steps]
  entropy: Array  # [B, D, steps]
  # The ids and the log-probabilities [B, D, steps, K] of the likeliest tokens, if a row lists them.
  alternatives: tuple[Array, Array] | None = None
  experts: Array | None = None  # [B, D, steps, L, active], those that each layer chose, if wanted


@compiled(static_argnums=0)
def encode_tiles(decoder: Decoder, outside: Part, tiles: Tiles | Array) -> jax.Array:
  """Returns the embeddings [B, I x J, D] of each shard's images."""
  return _by_row(outside.run(functools.partial(encode_images, decoder), tiles))


@compiled(static_argnums=0)
def embed_given(
  decoder: Decoder, outside: Part, inputs: PrefillInputs, images: jax.Array | None
) -> tuple[jax.Array, list[Pair]]:
  """Returns the embeddings [B, G, T, D] of given tokens, and their rotary tables."""
  x = _embed(decoder, outside, inputs.tokens)
  if images is not None and inputs.image_index is not None:
    x = with_images(x, images, inputs.image_index)
  return _by_row((x, decoder.rotary(inputs.positions)))


def _run_layers(
  call: _Call, decoder: Decoder, weights: SamplerWeights, pools: list[Pool], x: Any, *inputs: Any
) -> tuple[jax.Array, list[Pool], list[Any]]:
  """Returns the last layer's output, the updated pools, and any experts that each layer chose.

  `inputs` are those of `prefill`.
  """
  arch, (tables, view, adapters), updated, routes = decoder.arch, inputs, [], []
  period, blocks = arch.period, [decoder.block(place) for place in range(arch.period)]
  x, deep = jnp.split(x, [arch.width], -1) if x.shape[-1] > arch.width else (x, None)
  for index, pool in enumerate(pools):
    kind, layer = arch.kind(index), weights.layer(index, period, x)
    settings = tables[kind.rope], view, adapters, np.bool_(kind.is_sliding) if arch.window else None
    x, pool, chosen = call(_run_layer, blocks[index % period], layer, pool, x, *settings)
    if deep is not None and index * arch.width < deep.shape[-1]:
      x = with_deep_features(x, deep, index)
    updated.append(pool)
    routes += chosen
  return x, updated, routes


@compiled(static_argnums=0, donate_argnums=2, fused_sums=True)
def prefill(
  decoder: Decoder, weights: SamplerWeights, pools: list[Pool], *inputs: Any
) -> list[Pool]:
  """Stores given tokens' keys and values. `inputs` are embeddings, rotary, view and adapters."""
  return _run_layers(Compiled.nested, decoder, weights, pools, *inputs)[1]


def prefill_by_layer(
  decoder: Decoder, weights: SamplerWeights, pools: list[Pool], *inputs: Any
) -> list[Pool]:
  """Does what `prefill` does, with a call for each layer."""
  return _run_layers(Compiled.__call__, decoder, weights, pools, *inputs)[1]


@compiled(static_argnums=0, donate_argnums=2)
def decode(
  decoder: Decoder, weights: SamplerWeights, pools: list[Pool], state: DecodeState, *inputs: Any
) -> tuple[list[Pool], DecodeState]:
  """Decodes until every row has reached its limit or a stop token.

  Args:
    decoder: the module.
    weights: its weights.
    pools: each layer's KV pages, which are donated.
    state: the state before the first step.
    *inputs: the `DecodeInputs`, and a `PagedView` whose T is the steps.

  Returns:
    The updated pools, and the state after the last step, which every host can read.
  """

  def is_running(carry: Any) -> jax.Array:
    step, _, state = carry
    return (state.limit > step).any()

  def advance(carry: Any) -> Any:
    return carry[0] + 1, *_decode_step(Compiled.nested, decoder, weights, *carry, *inputs)

  _, pools, state = jax.lax.while_loop(is_running, advance, (jnp.int32(0), pools, state))
  return pools, on_every_host(state)


@compiled(static_argnums=0, donate_argnums=3)
def decode_step(
  decoder: Decoder, weights: SamplerWeights, *inputs: Any
) -> tuple[list[Pool], DecodeState]:
  """Decodes one token for every row, and returns the updated pools and state.

  `inputs` are the step's number within its chunk, and then the arguments of `decode` from the pools
  on. The pools are donated.
  """
  return _decode_step(Compiled.nested, decoder, weights, *inputs)


@jax.jit
def on_every_host(state: DecodeState) -> DecodeState:
  """Returns a state that every host can read."""
  return jax.tree.map(constrain, state)


def decode_step_by_layer(*inputs: Any) -> tuple[list[Pool], DecodeState]:
  """Does what `decode_step` does, with a call for each layer."""
  return _decode_step(Compiled.__call__, *inputs)


def _decode_step(
  call: _Call,
  decoder: Decoder,
  weights: SamplerWeights,
  step: Any,
  pools: list[Pool],
  state: DecodeState,
  inputs: DecodeInputs,
  view: PagedView,
) -> tuple[list[Pool], DecodeState]:
  addresses = view.slots, view.indices
  x, rotary, slots, indices = call(
    _embed_last, decoder, weights.outside, step, state, inputs.positions, *addresses
  )
  view = dataclasses.replace(view, slots=slots, indices=indices)
  x, pools, routes = _run_layers(call, decoder, weights, pools, x, rotary, view, inputs.adapters)
  outputs = x, [] if state.experts is None else routes
  keys = call(_keys_of_draws, step, inputs.keys, inputs.counters)
  return pools, call(
    _sample_next, decoder, weights.outside, step, state, *outputs, keys, inputs, view.lanes
  )


@compiled()
def _keys_of_draws(step: jax.Array, data: jax.Array, counters: jax.Array) -> jax.Array:
  """Returns the data [B, D, 2] of each draw's random key.

  It depends on the row and the token's place in it alone, so neither the mesh nor the rows that
  share the batch change it.
  """

  def key_of(data: Any, counters: Any) -> jax.Array:
    group, row, gained = counters
    key = jax.random.wrap_key_data(data)
    return functools.reduce(jax.random.fold_in, (group, row, gained + step), key)

  return _by_row(jax.random.key_data(jax.vmap(jax.vmap(key_of))(data, counters)))


@compiled(static_argnums=0)
def _embed_last(
  decoder: Decoder,
  outside: Part,
  step: jax.Array,
  state: DecodeState,
  positions: jax.Array,
  slots: jax.Array,
  indices: jax.Array,
) -> Any:
  """Returns the last tokens' embeddings and rotary tables, and the step's slots and indices."""
  x = _embed(decoder, outside, state.last[..., None])
  rotary = decoder.rotary(decoder.on_every_axis(positions[..., None] + step))
  # A row that has stopped stores nothing, so that a recurrent state stays fit for its next turn.
  slots = jnp.where(step < state.limit, slots[..., step], -1)
  return _by_row((x, rotary, slots[..., None], indices[..., step, None]))


@compiled(static_argnums=0, donate_argnums=2, fused_sums=True)
def _run_layer(
  block: Block,
  layer: Part,
  pool: Pool,
  x: jax.Array,
  rotary: Pair,
  view: PagedView,
  adapters: jax.Array,
  is_sliding: Array | None,
) -> tuple[jax.Array, Pool, list[jax.Array]]:
  apply = functools.partial(block.apply, is_sliding=is_sliding, mutable=ROUTING)
  (x, pool), routing = layer.run(apply, x, [pool], view, rotary, adapters=adapters)
  pool = jax.tree.map(lambda x: constrain(x, *POOL_AXES), pool)
  return _by_row(x), pool, _by_row(jax.tree.leaves(routing))


@compiled(static_argnums=0)
def _sample_next(
  decoder: Decoder,
  outside: Part,
  step: jax.Array,
  state: DecodeState,
  x: jax.Array,
  routes: list[jax.Array],
  key_data: jax.Array,
  inputs: DecodeInputs,
  lanes: Array | None,
) -> DecodeState:
  """Draws each row's next token."""

  def distribution(variables: Variables, x: jax.Array, temperature: jax.Array) -> jax.Array:
    hidden: Any = decoder.apply(variables, x[:, :, 0], method=Decoder.normalise)
    temperature = jnp.where(temperature > 0, temperature, 1)[..., None]
    head = head_of(decoder, variables)
    return log_distribution(hidden, head, temperature, decoder.arch.known_tokens)

  log_probs = outside.run(distribution, x, inputs.choice.temperature)
  keys = jax.random.wrap_key_data(key_data)
  scripted = inputs.script[..., step]
  token = jnp.where(scripted < 0, choose(log_probs, keys, inputs.choice, lanes), scripted)
  is_stop = (token[..., None] == inputs.stop_ids).any(-1)

  def record(so_far: Any, new: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(so_far, new, step, axis=2)

  if alternatives := state.alternatives:
    values, ids = (by_draw(x, lanes) for x in jax.lax.top_k(log_probs, alternatives[0].shape[-1]))
    alternatives = record(alternatives[0], ids), record(alternatives[1], values)
  if (experts := state.experts) is not None:
    experts = record(experts, by_draw(jnp.concatenate(routes, 2).astype(experts.dtype), lanes))
  if lanes is None:
    picked = pick(log_probs, token)
  else:
    picked = jax.vmap(lambda x, lane, token: x[lane, token])(log_probs, lanes, token)
  state = DecodeState(
    last=token[:, : state.last.shape[1]],  # Only rows that are their own lanes take a second step.
    limit=jnp.where(is_stop, jnp.minimum(state.limit, step + 1), state.limit),
    tokens=record(state.tokens, token),
    logprobs=record(state.logprobs, picked),
    entropy=record(state.entropy, by_draw(entropy_of(log_probs), lanes)),
    alternatives=alternatives,
    experts=experts,
  )
  return _by_row(state)


def _embed(decoder: Decoder, outside: Part, tokens: Array) -> jax.Array:
  return outside.run(functools.partial(decoder.apply, method=Decoder.embed), tokens)


def _by_row(tree: Any) -> Any:
  return jax.tree.map(lambda x: constrain(x, "batch"), tree)
