"""Gated DeltaNet: a short causal convolution, and then the delta rule in place of attention.

Axis letters are those of `devices/arrays.py`. Here K is the key heads and R the value heads that
share one. F is the channels of a key head: its query, its key and its R values.
"""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from rl4reason.devices.mesh import per_shard
from rl4reason.models.architecture import Architecture, Recurrence
from rl4reason.models.attention.paged import POOL_AXES, PagedView, Pool
from rl4reason.models.attention.prefix_tree import PrefixTreeMask
from rl4reason.models.layers import delta_rule
from rl4reason.models.layers.basic import Linear, RMSNorm
from rl4reason.models.precision import round_weight
from rl4reason.models.products import for_each_row

_BY_HEAD = "batch", None, None, "heads"


class _Inputs(NamedTuple):
  mixed: jax.Array  # [..., K, F], before the convolution
  g: jax.Array  # [..., K, R]
  beta: jax.Array  # [..., K, R]


def state_shapes(sizes: Recurrence, shards: int, slots: int) -> tuple[tuple[int, ...], ...]:
  """Returns the shapes of a layer's pool: the rule's states, and the convolution's last inputs."""
  lead, repeats = (shards, sizes.key_heads, slots), sizes.value_heads // sizes.key_heads
  recent = sizes.taps - 1, sizes.channels // sizes.key_heads
  return (*lead, repeats * sizes.value_width, sizes.key_width), (*lead, *recent)


class DeltaNet(nn.Module):
  """Mixes tokens through a state of fixed size, in a pack or in the sampler."""

  arch: Architecture
  lora_scale: float

  @nn.compact
  def __call__(self, x: jax.Array, past: list[Pool], view: Any) -> tuple[jax.Array, Any]:
    """Returns the outputs [B, G, T, D], and with a `PagedView` the updated pool.

    The arguments are those of `decoder.Block`. Dense caches hold no state, so `past` may have none.
    """
    sizes = self.arch.recurrence
    assert sizes
    linear, heads = functools.partial(Linear, lora_scale=self.lora_scale), sizes.value_heads

    def by_head(y: jax.Array) -> jax.Array:
      return y.reshape(*y.shape[:-1], sizes.key_heads, -1)

    def regrouped(y: jax.Array) -> jax.Array:
      keys = sizes.key_heads * sizes.key_width
      return jnp.concatenate([by_head(part) for part in jnp.split(y, [keys, 2 * keys], -1)], -1)

    def parameter(name: str, *shape: int) -> jax.Array:
      weight = self.param(name, nn.initializers.normal(0.5), shape)
      return round_weight(weight, x.dtype).astype(jnp.float32)

    mixed = regrouped(linear(sizes.channels, ("heads", "embed"), name="qkv")(x))
    gate = linear(heads * sizes.value_width, ("heads", "embed"), name="gate")(x)
    beta = nn.sigmoid(linear(heads, ("heads", "embed"), name="write")(x).astype(jnp.float32))
    rate = linear(heads, ("heads", "embed"), name="decay")(x) + parameter("decay_bias", heads)
    g = -jnp.exp(parameter("log_decay", heads)) * nn.softplus(rate)
    kernel = regrouped(parameter("convolution", sizes.channels, 1, sizes.taps)[:, 0].T)

    inputs, pool = _Inputs(mixed, by_head(g), by_head(beta)), None
    if isinstance(view, PagedView):
      y, pool = _over_slots(sizes, inputs, kernel, past[0], view)
    elif isinstance(view, PrefixTreeMask):
      y = _over_packs(sizes, inputs, kernel, view)
    else:
      assert not past
      y = jax.vmap(jax.vmap(functools.partial(_from_zero, sizes, kernel)))(inputs)
    y = RMSNorm(self.arch.norm_eps, x.dtype.name, name="norm")(y).reshape(gate.shape)
    y = (y * nn.silu(gate.astype(jnp.float32))).astype(x.dtype)
    return linear(self.arch.width, ("embed", "heads"), name="out")(y), pool


def _tokens(sizes: Recurrence, x: _Inputs, earlier: list[Any], kernel: jax.Array) -> Any:
  """Convolves the tokens with the `earlier` ones, oldest first, and returns the rule's inputs."""
  taps = zip([*earlier, x.mixed], jnp.unstack(kernel), strict=True)
  mixed = nn.silu(sum(y * _spread(w, y.shape) for y, w in taps))
  q, k, v = jnp.split(mixed, [sizes.key_width, 2 * sizes.key_width], -1)
  q, k = (y * jax.lax.rsqrt((y * y).sum(-1, keepdims=True) + 1e-6) for y in (q, k))
  return delta_rule.Tokens(q * sizes.key_width**-0.5, k, v.reshape(*x.g.shape, -1), x.g, x.beta)


def _spread(weights: jax.Array, shape: tuple[int, ...]) -> jax.Array:
  """Broadcasts one tap's weights [K, F] over tokens [T, K, F], in a form with a quick gradient."""
  if weights.shape != shape[1:]:
    return weights
  return for_each_row(weights.ravel(), (shape[0], weights.size)).reshape(shape)


def _over_packs(sizes: Recurrence, x: _Inputs, kernel: jax.Array, tree: PrefixTreeMask) -> Any:
  def run_pack(x: _Inputs, kernel: jax.Array, chunks: Any) -> jax.Array:
    earlier = [x.mixed.at[y].get(mode="fill", fill_value=0) for y in chunks.earlier]
    return delta_rule.over_pack(_tokens(sizes, x, earlier, kernel), chunks)

  def run_shard(x: _Inputs, kernel: jax.Array, chunks: Any) -> _Inputs:
    own = [jax.tree.map(lambda y, b=b: y[b], (x, chunks)) for b in range(len(x.g))]
    y = jnp.stack([run_pack(jax.tree.map(lambda y: y[0], a), kernel, b) for a, b in own])
    return x._replace(mixed=y[:, None])

  inputs = (x, _BY_HEAD), (kernel, (None, "heads")), (tree.chunks, ["batch"])
  return per_shard(run_shard, *inputs).mixed


def _continue(sizes: Recurrence, kernel: jax.Array, memory: Pool, x: _Inputs, count: Any) -> Any:
  """Reads the first `count` of T tokens. Returns the new memory, and outputs [T, K, R, values]."""
  (state, recent), length = memory, len(x.g)
  whole = jnp.concatenate([recent.swapaxes(0, 1), x.mixed])
  is_real = (jnp.arange(length) < count)[:, None, None]
  x = _Inputs(x.mixed, jnp.where(is_real, x.g, 0), jnp.where(is_real, x.beta, 0))
  earlier = [whole[i : i + length] for i in range(sizes.taps - 1)]
  state, outputs, _ = delta_rule.chunk(state, _tokens(sizes, x, earlier, kernel))
  recent = jax.lax.dynamic_slice_in_dim(whole, count, sizes.taps - 1)
  return (state, recent.swapaxes(0, 1)), outputs


def _from_zero(sizes: Recurrence, kernel: jax.Array, x: _Inputs) -> jax.Array:
  state, recent = (jnp.zeros(shape)[0, :, 0] for shape in state_shapes(sizes, 1, 1))
  return _continue(sizes, kernel, (state, recent), x, len(x.g))[1]


def _over_slots(sizes: Recurrence, x: _Inputs, kernel: jax.Array, pool: Pool, view: Any) -> Any:
  def run_shard(arrays: Any, x: _Inputs, kernel: jax.Array, view: PagedView) -> Any:
    pool, x, view = jax.tree.map(lambda y: y.squeeze(0), (arrays[1], x, view))
    y, pool = (_decode if view.reads else _prefill)(sizes, kernel, pool, x, view)
    return jax.tree.map(lambda y: y[None], (jnp.moveaxis(y, 2, 0), pool))

  like = jnp.moveaxis(x.g, 3, 1)  # It gives the outputs their sharding.
  inputs = ((like, pool), POOL_AXES), (x, _BY_HEAD), (kernel, (None, "heads")), (view, ["batch"])
  y, pool = per_shard(run_shard, *inputs)
  return jnp.moveaxis(y, 1, 3), pool


def _decode(sizes: Recurrence, kernel: jax.Array, pool: Pool, x: _Inputs, view: Any) -> Any:
  """Takes each row's token to its slot, so that the pool is updated in place and never gathered."""
  (states, recent), homes = pool, view.states.homes
  slots = jnp.where(view.slots[:, 0] < 0, states.shape[1], homes)

  def by_slot(y: jax.Array) -> jax.Array:
    spread = jnp.zeros((states.shape[1], *y.shape[2:]), y.dtype)
    return spread.at[slots].set(y[:, 0], mode="drop").swapaxes(0, 1)

  x, is_live = jax.tree.map(by_slot, x), by_slot(jnp.ones((len(slots), 1, 1, 1, 1), bool))
  tokens = _tokens(sizes, x, list(jnp.moveaxis(recent, 2, 0)), kernel[:, :, None])
  states, outputs = delta_rule.step(states, tokens)
  shifted = jnp.concatenate([recent[:, :, 1:], x.mixed[:, :, None]], 2)
  return outputs.swapaxes(0, 1)[homes, None], (states, jnp.where(is_live, shifted, recent))


def _prefill(sizes: Recurrence, kernel: jax.Array, pool: Pool, x: _Inputs, view: Any) -> Any:
  """Takes the view's moves in order, since a block may continue from what an earlier one left."""
  moves, counts = view.states.moves, (view.slots >= 0).sum(1)
  zeros = jnp.zeros((*x.g.shape, sizes.value_width))

  def move(i: jax.Array, carry: tuple[jax.Array, Pool]) -> tuple[jax.Array, Pool]:
    (outputs, pool), (block, source, target) = carry, moves[i]
    memory = jax.tree.map(lambda y: jnp.where(source < 0, 0, y[:, source]), pool)
    own = jax.tree.map(lambda y: y[block], x)
    read = functools.partial(_continue, sizes, kernel, x=own, count=counts[block])
    memory, y = jax.lax.cond(block < 0, lambda kept: (kept, zeros[0]), read, memory)
    outputs = outputs.at[jnp.where(block < 0, len(outputs), block)].set(y, mode="drop")
    return outputs, jax.tree.map(lambda old, new: old.at[:, target].set(new), pool, memory)

  return jax.lax.fori_loop(0, (moves[:, 2] >= 0).sum(), move, (zeros, pool))
