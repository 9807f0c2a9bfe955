"""Attention over a pool of KV pages (PagedAttention, arXiv:2309.06180).

A row attends to its pages in its own order, so where they lie in the pool does not change the
result. Axis letters are those of `devices/arrays.py`.
"""

import dataclasses
import functools
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp

from rl4reason.devices.arrays import Array
from rl4reason.devices.mesh import per_shard
from rl4reason.models.attention import cudnn
from rl4reason.models.attention.blocks import MASKED, Triple, Window, absorb
from rl4reason.models.precision import as_bits, from_bits
from rl4reason.models.products import matmul

# One layer's keys and values, each [B, K, P, S, H], with bfloat16 stored as its bits.
Pool = tuple[jax.Array, jax.Array]
POOL_AXES = "batch", "heads"

_PREFILL_KEYS = 128  # A prefill attends to at least this many keys at a time.
_MIXED_PAGES = 4


@flax.struct.dataclass
class Reads:
  """A list of C pages, each of which is read once for the queries of up to W rows."""

  pages: Array | None  # [B, C], with -1 as padding at the end. None is the whole pool, in place.
  rows: Array  # [B, C, W], or -1 for no row
  # If set, a loop gathers this many pages at a time, and stops at the padding.
  block: int | None = flax.struct.field(pytree_node=False, default=None)
  is_fused: bool = flax.struct.field(pytree_node=False, default=False)  # Whether cuDNN reads them.


@flax.struct.dataclass
class StateView:
  """The slots of a recurrent layer's pool that decoding (`homes`) or a prefill (`moves`) uses."""

  homes: Array | None = None  # [B, G], each row's slot
  # [B, moves, 3]. Each is a block to read or -1 for none, the slot to start from or -1 for a state
  # of zeros, and the slot to write. Rows of -1 pad the end.
  moves: Array | None = None


@flax.struct.dataclass
class PagedView:
  """Where G rows write their T new tokens in the pool, and which pages they attend to."""

  slots: Array  # [B, G, T], a token's page x S + its offset in it, or -1 not to store it
  indices: Array  # [B, G, T], a token's index in its sequence
  starts: Array  # [B, P], the index in its sequence of each page's first token
  ends: Array  # [B, P], the index just after each page's last token
  # [B, G, pages of a row], padded with -1. Without `reads` an entry is a page. With them it is the
  # row's place among their C x W readers, counted through all the lists.
  table: Array
  reads: tuple[Reads, ...] = ()  # Decoding has them, and a prefill does not.
  states: StateView | None = None  # For a model with recurrent layers.
  # [B, D]. If set, `slots` is [B, D, T], and this says which row's token goes in each of them.
  lanes: Array | None = None
  window: Array | None = None  # [B], how many tokens a query sees. `attend_paged` sets it.


def attend_paged(
  q: jax.Array, new: Pool, pool: Pool, view: PagedView, window: Window | None = None
) -> tuple[jax.Array, Pool]:
  """Stores new tokens' keys and values, and attends from their queries to each row's pages.

  Args:
    q: queries [B, G, K, T, R, H].
    new: the same tokens' keys and values, [B, G, K, T, H].
    pool: the layer's pages.
    view: where each row's tokens lie.
    window: how far back a query sees, if the model has sliding layers.

  Returns:
    The output [B, G, K, T, R, H], and the updated pool.
  """

  def attend_shard(arrays: Any, new: Pool, view: PagedView) -> Any:
    (q, pool), new, view = jax.tree.map(lambda x: x.squeeze(0), (arrays, new, view))
    new = new if view.lanes is None else (_take(new[0], view.lanes), _take(new[1], view.lanes))
    pool = _store(pool[0], new[0], view.slots), _store(pool[1], new[1], view.slots)
    output = (_decode if view.reads else _prefill)(q, pool, view)
    return jax.tree.map(lambda x: x[None], (output.astype(q.dtype), pool))

  if window:
    view = dataclasses.replace(view, window=jnp.full(len(q), window.tokens))
  q, new = jax.tree.map(lambda x: x.swapaxes(1, 2), (q, new))
  output, pool = per_shard(
    attend_shard, ((q, pool), POOL_AXES), (new, POOL_AXES), (view, ["batch"])
  )
  return output.swapaxes(1, 2), pool


def _store(pages: jax.Array, new: jax.Array, slots: Array) -> jax.Array:
  """Writes keys or values [K, G, T, H] into a shard's pages [K, P, S, H]."""
  flat = pages.reshape(-1, pages.shape[-1])
  places = slots + len(flat) // len(pages) * jnp.arange(len(pages))[:, None, None]
  past_the_end = len(flat) + jnp.arange(places.size).reshape(places.shape)
  places = jnp.where(slots < 0, past_the_end, places)
  flat = flat.at[places].set(as_bits(new), mode="drop", unique_indices=True)
  # Without the barrier, XLA would copy the pool to write it once for each of its readers.
  return jax.lax.optimization_barrier(flat).reshape(pages.shape)


def _decode(q: jax.Array, pool: Pool, view: PagedView) -> jax.Array:
  """Attends from one token a row. Each page fetches its readers' queries, so no key is repeated."""
  outputs, peaks, totals = _attend_to_lists(q[:, :, 0], pool, view)
  peaks = jnp.where(view.table[..., None, None] < 0, MASKED, _take(peaks, view.table))
  shares = jnp.exp(peaks - peaks.max(2, keepdims=True))
  shares /= (shares * _take(totals, view.table)).sum(2, keepdims=True)

  def plain(outputs: jax.Array, shares: jax.Array, table: jax.Array) -> jax.Array:
    return (shares * _take(outputs, table)).sum(2)

  inputs = outputs, shares, view.table
  return jax.lax.platform_dependent(*inputs, cpu=_mix_in_a_loop, default=plain)[:, :, None]


def _mix_in_a_loop(outputs: jax.Array, shares: jax.Array, table: jax.Array) -> jax.Array:
  """Adds up each row's pages' outputs [K, G, R, H]. A CPU vectorises no sum over an outer axis."""
  block = min(table.shape[1], _MIXED_PAGES)

  def step(i: jax.Array, total: jax.Array) -> jax.Array:
    for offset in range(block):
      column = i * block + offset
      total += shares[:, :, column] * _take(outputs, table[:, column])
    return total

  steps = -(-(table >= 0).sum(1).max() // block)
  return jax.lax.fori_loop(
    0, steps, step, jnp.zeros((len(outputs), len(table), *outputs.shape[2:]))
  )


def _attend_to_lists(q: jax.Array, pool: Pool, view: PagedView) -> Triple:
  """Returns the results of `_attend_to_pages` for all the view's reads, one list after another."""
  attend = functools.partial(_attend_to_pages, q, pool, view)
  if not any(reads.block for reads in view.reads):
    fused = functools.partial(_attend_in_cudnn, q, pool, view)
    parts = [fused(x.rows) if x.is_fused else attend(x.pages, x.rows) for x in view.reads]
    if view.reads[0].is_fused:  # Its outputs have 16 bits, and widening them all would cost more.
      parts[1:] = [((x / n).astype(q.dtype), peak + jnp.log(n), n / n) for x, peak, n in parts[1:]]
    return jax.tree.map(lambda *x: jnp.concatenate(x, 1), *parts)

  def step(reads: Any, block: int, first: int, i: jax.Array, results: Triple) -> Triple:
    pages, rows = (
      jax.lax.dynamic_slice_in_dim(x, i * block, block) for x in (reads.pages, reads.rows)
    )
    put = functools.partial(
      jax.lax.dynamic_update_slice_in_dim, start_index=first + i * rows.size, axis=1
    )
    return jax.tree.map(put, results, attend(pages, rows))

  shape, first = (len(q), sum(reads.rows.size for reads in view.reads), q.shape[2]), 0
  results = jnp.zeros((*shape, q.shape[-1])), jnp.zeros((*shape, 1)), jnp.zeros((*shape, 1))
  for reads in view.reads:
    assert reads.pages is not None and reads.block
    block = min(reads.block, len(reads.pages))
    steps = -(-(reads.pages >= 0).sum() // block)
    results = jax.lax.fori_loop(0, steps, functools.partial(step, reads, block, first), results)
    first += reads.rows.size
  return results


def _attend_to_pages(
  q: jax.Array, pool: Pool, view: PagedView, pages: Array | None, rows: Array
) -> Triple:
  """Attends from the queries [K, G, R, H] of `rows` [C, W] to each of `pages` [C] by itself.

  Returns:
    The unnormalised outputs [K, C x W, R, H], the largest scores [K, C x W, R, 1], and the sums of
    the unnormalised weights [K, C x W, R, 1].
  """
  (keys, values), starts, ends = pool, view.starts, view.ends
  if pages is not None:
    keys, values = _take(keys, pages), _take(values, pages)
    starts, ends = _take(starts, pages, axis=0), _take(ends, pages, axis=0)
  (heads, count, size, head_width), repeats = keys.shape, q.shape[2]
  queries = _take(q, rows).reshape(heads, count, -1, head_width)

  def keys_first(queries: jax.Array, keys: jax.Array) -> jax.Array:
    # A CPU repacks the right-hand operand, so that should be the small one.
    return jax.lax.optimization_barrier(matmul(keys, queries, transpose_b=True)).mT

  plain = functools.partial(matmul, transpose_b=True)
  scores = jax.lax.platform_dependent(queries, from_bits(keys), cpu=keys_first, default=plain)
  lengths = (_take(view.indices[:, 0], rows, axis=0) + 1).repeat(repeats, 1)
  visible = jnp.arange(size) < (jnp.minimum(ends[:, None], lengths) - starts[:, None])[..., None]
  if view.window is not None:
    visible &= jnp.arange(size) >= (lengths - view.window - starts[:, None])[..., None]
  scores = jnp.where(visible, scores * head_width**-0.5, MASKED)
  peak = scores.max(-1, keepdims=True)
  weights = jnp.exp(scores - peak)
  results = matmul(weights, from_bits(values)), peak, weights.sum(-1, keepdims=True)
  return jax.tree.map(lambda x: x.reshape(heads, -1, repeats, x.shape[-1]), results)


def _attend_in_cudnn(q: jax.Array, pool: Pool, view: PagedView, rows: Array) -> Triple:
  """Does what `_attend_to_pages` does for the whole pool, with one row [P, 1] for each page."""
  ends = jnp.minimum(view.ends, _take(view.indices[:, 0], rows[:, 0], axis=0) + 1)
  counts = jnp.where(rows[:, 0] < 0, 0, ends - view.starts)
  inputs = _take(q, rows[:, 0]), *map(from_bits, pool), jnp.maximum(counts, 1)
  outputs, log_totals = cudnn.attend_to_pages(*inputs)
  peaks = jnp.where(counts[:, None] > 0, log_totals, MASKED)[..., None]
  return outputs, peaks, jnp.ones_like(peaks)


def _prefill(q: jax.Array, pool: Pool, view: PagedView) -> jax.Array:
  """Attends from T tokens a row, with an online softmax over a few of its pages at a time."""
  (heads, rows, _, repeats, head_width), size = q.shape, pool[0].shape[2]
  block = min(view.table.shape[1], max(1, _PREFILL_KEYS // size))
  queries = q.reshape(heads, rows, -1, head_width)
  indices = view.indices.repeat(repeats, 1)[..., None]

  def step(i: jax.Array, state: Triple) -> Triple:
    pages = jax.lax.dynamic_slice_in_dim(view.table, i * block, block, axis=1)
    keys, values = (from_bits(_take(x, pages).reshape(heads, rows, -1, head_width)) for x in pool)
    starts, ends = (_take(x, pages, axis=0)[..., None] for x in (view.starts, view.ends))
    key_indices = starts + jnp.arange(size)
    is_stored = (key_indices < ends) & (pages[..., None] >= 0)
    key_indices, is_stored = (x.reshape(rows, 1, -1) for x in (key_indices, is_stored))
    visible = is_stored & (key_indices <= indices)
    if view.window is not None:
      visible &= key_indices > indices - view.window
    return absorb(state, queries, keys, values, visible)

  column = jnp.zeros((*queries.shape[:-1], 1))
  steps = jnp.maximum(1, -(-(view.table >= 0).sum(1).max() // block))
  start = jnp.zeros(queries.shape), column + MASKED, column
  output, _, total = jax.lax.fori_loop(0, steps, step, start)
  return (output / total).reshape(q.shape)


def _take(x: Array, indices: Array, axis: int = 1) -> jax.Array:
  """Gathers along an axis, by default that after K. Padding, which is -1, takes the first entry."""
  return jnp.take(x, indices, axis=axis, mode="clip")
