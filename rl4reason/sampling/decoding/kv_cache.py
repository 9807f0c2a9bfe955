"""The KV cache: a pool of pages on the devices, and the tables through which rows use it.

A row knows its cache only as a `RowCache`, and the scheduler knows only how many pages that takes.
What a page holds is known here and to the attention layer. Axis letters are those of
`devices/arrays.py`.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rl4reason.devices.compiling import compiled
from rl4reason.devices.mesh import bytes_per_device, constrain, put_batch, shard_count, sharding
from rl4reason.devices.properties import free_memory_bytes
from rl4reason.models.architecture import layer_weights
from rl4reason.models.attention.kernels import reads_pages_fused
from rl4reason.models.attention.packing import bucket, power_of_two
from rl4reason.models.attention.paged import POOL_AXES, PagedView, Pool, Reads, StateView
from rl4reason.models.layers.delta_net import state_shapes
from rl4reason.models.model import Model
from rl4reason.models.precision import storage_dtype
from rl4reason.sampling.decoding.memory import cache_budget
from rl4reason.sampling.decoding.pages import PageAllocator, RowCache
from rl4reason.sampling.decoding.sizes import Tuning
from rl4reason.sampling.decoding.states import StateSlots, slots_for

_MIN_PAGES, _MIN_TABLE, _MIN_SHARED_READS = 64, 8, 16
_MIN_READERS, _MAX_READERS = 8, 32  # The rows that one read of a shared page serves.
# Up to these sizes, a pool and a table start large enough for every row to reach its limit.
_UPFRONT_BYTES, _UPFRONT_TABLE = 2**28, 32
_FIRST_PAGES = 3  # For each row, in a pool that is read in place.
_TPU_TILE = 128  # A TPU may pad an array's last axis to a multiple of this.
_COPIED_TOKENS = 512  # In one call.
_GATHERED_BYTES = 2**19  # Of one layer's pages at a time, which then stay in a CPU's own cache.


class Span(NamedTuple):
  """Consecutive tokens of a row that a program is about to compute."""

  cache: RowCache
  start: int
  size: int


class KVCache:
  """Holds `pools`, one for each layer, which grow on demand up to `capacity` pages a shard.

  A recurrent layer's pool has slots in place of pages: one for each of up to `max_rows` rows.
  """

  def __init__(self, model: Model, tuning: Tuning, max_rows: int) -> None:
    self._model, self._tuning, arch = model, tuning, model.decoder.arch
    shards = range(shard_count(model.mesh, "batch"))
    self.allocators = [PageAllocator(tuning.page_size) for _ in shards]
    self.states = [StateSlots() for _ in shards if arch.recurrence]
    self._layer_page_bytes = bytes_per_device(self._page_pool(1))
    if model.mesh.devices.flat[0].platform == "tpu":
      padded = -(-arch.head_width // _TPU_TILE) * _TPU_TILE
      self._layer_page_bytes = self._layer_page_bytes * padded // arch.head_width
    self._page_bytes = max(1, arch.attention_layers) * self._layer_page_bytes
    budget = tuning.cache_bytes or cache_budget(model, free_memory_bytes(model.mesh))
    if arch.recurrence:  # States may take up to half of the memory.
      each = (arch.layers - arch.attention_layers) * bytes_per_device(self._state_pool(1))
      while max_rows > 1 and slots_for(max_rows) * each > budget // 2:
        max_rows -= 1
      budget -= min(slots_for(max_rows) * each, budget // 2)
    self.capacity, self.max_rows = budget // self._page_bytes, max_rows
    self.pools: list[Pool] = []
    self._is_fused = reads_pages_fused(model.mesh, arch, model.decoder.dtype)
    self.expected_rows = 0  # On a shard, with those that wait for a reply or have yet to come.
    # These sizes are compiled into the programs, so they change seldom.
    self._pages, self._table, self._shared_reads = 0, _MIN_TABLE, _MIN_SHARED_READS
    self._readers, self.state_rows = _MIN_READERS, 0

  def pool_shapes(self) -> list[Any]:
    """Returns the shapes and shardings of each layer's pool, at the sizes last chosen."""
    arch, pages = self._model.decoder.arch, self._page_pool(self._pages)
    states = arch.recurrence and self._state_pool(slots_for(self.state_rows))
    return [states if arch.kind(i).is_recurrent else pages for i in range(arch.layers)]

  def fit(self, rows: Sequence[Sequence[tuple[RowCache, int]]], group_size: int) -> None:
    """Grows or shrinks the pool on the devices so that it holds the pages handed out so far.

    The arguments are those of `choose_sizes`.
    """
    before = self._pages, self.state_rows
    pages = self.choose_sizes(rows, group_size)
    if not self.pools:
      self.pools = _zeros(tuple(self.pool_shapes()))
      return
    if pages != before[0]:
      kept = np.zeros((len(self.allocators), pages), np.int32)
      for shard, allocator in enumerate(self.allocators):
        places = allocator.compact() if pages < before[0] else range(before[0])
        kept[shard, : len(places)] = places
      self._gather(kept, is_recurrent=False)
    if self.state_rows != before[1]:
      slots = np.arange(slots_for(self.state_rows), dtype=np.int32)
      self._gather(np.tile(slots, (len(self.allocators), 1)), is_recurrent=True)

  def copy(self, pairs: Sequence[Sequence[tuple[Span, Span]]]) -> None:
    """Copies the keys and values of each shard's first spans to its second ones."""
    if not any(pairs):
      return
    longest, most = max(x.size for own in pairs for x, _ in own), max(map(len, pairs))
    sides = [self.slots_of([[x[i] for x in own] for own in pairs], most, longest) for i in (0, 1)]
    slots = np.stack(sides, 1).reshape(len(pairs), 2, -1)
    slots = np.pad(
      slots, ((0, 0), (0, 0), (0, -slots.shape[2] % _COPIED_TOKENS)), constant_values=-1
    )
    for part in np.split(slots, slots.shape[2] // _COPIED_TOKENS, axis=2):
      places = put_batch(self._model.mesh, part)
      self.pools = [_copy_tokens(pool, places) for pool in self.pools]

  def _gather(self, kept: np.ndarray, *, is_recurrent: bool) -> None:
    """Rebuilds one kind of pool a layer at a time, so that the old and new never both exist."""
    places = put_batch(self._model.mesh, kept)
    for layer, pool in enumerate(self.pools):
      if self._model.decoder.arch.kind(layer).is_recurrent == is_recurrent:
        self.pools[layer] = jax.block_until_ready(_gather_pages(pool, places))

  def _page_pool(self, pages: int) -> Any:
    """Returns the shapes [B, K, P, S, H] of one layer's keys and values."""
    decoder, arch = self._model.decoder, self._model.decoder.arch
    shape = len(self.allocators), arch.kv_heads, pages, self._tuning.page_size, arch.head_width
    return (self._abstract(shape, storage_dtype(decoder.dtype)),) * 2

  def _state_pool(self, slots: int) -> Any:
    sizes = self._model.decoder.arch.recurrence
    assert sizes
    shapes = state_shapes(sizes, len(self.allocators), slots)
    return tuple(self._abstract(shape, jnp.float32) for shape in shapes)

  def _abstract(self, shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding(self._model.mesh, shape, POOL_AXES))

  def prefill_view(self, spans: Sequence[Sequence[Span]], rows: int, tokens: int) -> PagedView:
    """Returns the host arrays with which each shard's spans are read, as `rows` x `tokens`."""
    table = np.full((len(spans), rows, self._table), -1, np.int32)
    for shard, own in enumerate(spans):
      for row, (cache, start, count) in enumerate(own):
        pages = [page.index for page in cache.pages if page.start < start + count]
        table[shard, row, : len(pages)] = pages
    return self._view(spans, tokens, table)

  def decode_view(self, spans: Sequence[Sequence[Span]], rows: int, steps: int) -> PagedView:
    """Returns the host arrays with which each shard's `rows` decode up to `steps` tokens."""
    lists = [self._split_reads(own) for own in spans]
    most_shared = max(len(shared) for _, shared in lists)
    if self._tuning.is_fused:
      likely = max(min(rows, self.expected_rows), rows // 4 * self._tuning.reads_whole_pool)
      self._shared_reads = max(self._shared_reads, power_of_two(max(most_shared, likely)))
    else:  # Its batch takes many sizes, so other sizes should follow from that one.
      self._shared_reads = _coarse(most_shared, max(_MIN_SHARED_READS, power_of_two(rows)))
    in_place, shards = self._tuning.reads_whole_pool, len(spans)
    count = self._pages if in_place else power_of_two(min(self._pages, rows * self._table))
    own, shared = self._reads(count, 1), self._reads(self._shared_reads, self._readers)
    table = np.full((shards, rows, self._table), -1, np.int32)
    for shard, (alone, together) in enumerate(lists):
      if alone:
        pages, row, column = np.array(alone).T
        places = pages if in_place else np.arange(len(alone))
        own.pages[shard, places], own.rows[shard, places, 0] = pages, row
        table[shard, row, column] = places
      for place, (page, column, readers) in enumerate(together):
        shared.pages[shard, place], shared.rows[shard, place, : len(readers)] = page, readers
        table[shard, readers, column] = count + place * self._readers + np.arange(len(readers))
    reads = own.replace(pages=None, is_fused=self._is_fused) if in_place else own, shared
    states = None
    if self.states:
      homes = [[span.cache.slot for span in own] + [0] * (rows - len(own)) for own in spans]
      states = StateView(homes=np.array(homes, np.int32))
    return dataclasses.replace(self._view(spans, steps, table), reads=reads, states=states)

  def choose_sizes(self, rows: Sequence[Sequence[tuple[RowCache, int]]], group_size: int) -> int:
    """Sizes the pool and the tables for the pages handed out so far, and returns the pool's pages.

    Args:
      rows: for each shard, its rows' caches, each with the length that it may reach in this turn.
      group_size: the most rows that a group has had.
    """
    longest = most = 0
    in_place = self._tuning.reads_whole_pool
    upfront = _UPFRONT_TABLE * (2 if in_place else 1)
    for allocator, own in zip(self.allocators, rows, strict=True):
      more = [min(allocator.pages_to_reserve(*row), upfront) for row in own]
      most = max(most, allocator.in_use + sum(more))
      for (cache, _), count in zip(own, more, strict=True):
        longest = max(longest, len(cache.pages), min(len(cache.pages) + count, upfront))
    self._table = max(self._table, bucket(longest, 8, 4) if in_place else power_of_two(longest))
    self._readers = max(self._readers, min(power_of_two(group_size), _MAX_READERS))
    self._pages = self._pool_size(max(most, self.expected_rows * longest), max(map(len, rows)))
    if self.states:
      pairs = zip(self.states, rows, strict=True)
      owners = max(len(slots.owners(cache for cache, _ in own)) for slots, own in pairs)
      self.state_rows = max(
        self.state_rows, min(bucket(max(owners, self.expected_rows), 8), self.max_rows)
      )
    return self._pages

  def _pool_size(self, most: int, rows: int) -> int:
    """Returns the pages to have now, given the `most` that a shard's `rows` may come to need."""
    extent = max(allocator.extent for allocator in self.allocators)
    if self._tuning.reads_whole_pool:
      # Reading pages that take less than an eighth of the weights' bytes costs next to nothing.
      weights = layer_weights(self._model.decoder.arch) * self._page_pool(1)[0].dtype.itemsize
      # cuDNN skips unused pages, so there a pool starts larger and never shrinks.
      first = min(most, _FIRST_PAGES * rows * (2 if self._is_fused else 1))
      least = max(_MIN_PAGES, weights // 8 // self._page_bytes, first)

      def size_for(pages: int) -> int:  # Each size is compiled, so they lie a factor of two apart.
        return _FIRST_PAGES * power_of_two(-(-max(least, pages) // _FIRST_PAGES))

      in_use = max(allocator.in_use for allocator in self.allocators)
      if (smaller := size_for(in_use + in_use // 4)) < self._pages and not self._is_fused:
        return smaller
      wanted = size_for(extent)
    else:
      wanted = power_of_two(max(extent, _MIN_PAGES, min(most, _UPFRONT_BYTES // self._page_bytes)))
      if not self._tuning.is_fused:
        wanted = max(
          wanted, min(_coarse(wanted, _MIN_PAGES), power_of_two(_UPFRONT_BYTES // self._page_bytes))
        )
    if extent <= self._pages:
      return self._pages
    # A single row may need more than the capacity, and is then given it.
    return min(wanted, self.capacity) if extent <= self.capacity else bucket(extent, 8)

  def _reads(self, count: int, width: int) -> Any:
    """Returns an empty list of `count` reads for each shard."""
    shape = len(self.allocators), count
    at_once = power_of_two(_GATHERED_BYTES // self._layer_page_bytes // math.isqrt(width))
    block = None if self._tuning.reads_whole_pool else at_once
    return Reads(np.full(shape, -1, np.int32), np.full((*shape, width), -1, np.int32), block)

  def _split_reads(self, spans: Sequence[Span]) -> tuple[list[Any], list[Any]]:
    """Divides the rows' pages into those that one row reads and those that several share.

    Returns:
      A (page, row, column) for each of the former and a (page, column, rows) for each read of the
      latter, where `column` is the page's place in its rows' tables.
    """
    by_page = collections.defaultdict(list)
    for row, span in enumerate(spans):
      for column, page in enumerate(span.cache.pages):
        if page.start < span.start + span.size:
          by_page[page.index, column].append(row)
    alone = [(page, rows[0], column) for (page, column), rows in by_page.items() if len(rows) == 1]
    together = [
      (page, column, rows[first : first + self._readers])
      for (page, column), rows in by_page.items()
      for first in range(0, len(rows) * (len(rows) > 1), self._readers)
    ]
    return alone, together

  def _view(self, spans: Sequence[Sequence[Span]], tokens: int, table: np.ndarray) -> PagedView:
    """Returns a view with this table, in which each span has up to `tokens` tokens to store."""
    firsts = np.zeros((*table.shape[:2], 1), np.int32)
    for shard, own in enumerate(spans):
      firsts[shard, : len(own), 0] = [span.start for span in own]
    starts, ends = np.stack([allocator.spans(self._pages) for allocator in self.allocators], 1)
    slots = self.slots_of(spans, table.shape[1], tokens)
    return PagedView(slots, firsts + np.arange(tokens, dtype=np.int32), starts, ends, table)

  def slots_of(self, spans: Sequence[Sequence[Span]], rows: int, tokens: int) -> np.ndarray:
    """Returns where in the pool each span's tokens go, as [B, rows, tokens] padded with -1."""
    slots = np.full((len(spans), rows, tokens), -1, np.int32)
    for shard, own in enumerate(spans):
      for row, (cache, start, count) in enumerate(own):
        for page in reversed(cache.pages):
          if page.end <= start:
            break
          low, high = max(page.start, start), min(page.end, start + count)
          if low < high:
            offset = page.index * self._tuning.page_size - page.start
            slots[shard, row, low - start : high - start] = range(offset + low, offset + high)
    return slots


def _coarse(size: int, least: int) -> int:
  """Returns the first of `least`, 4 x `least`, 16 x `least` and so on that holds `size`."""
  return least if size <= least else _coarse(size, 4 * least)


@functools.partial(jax.jit, static_argnums=0)
def _zeros(shapes: tuple[Any, ...]) -> list[Pool]:
  return jax.tree.map(lambda x: constrain(jnp.zeros(x.shape, x.dtype), *POOL_AXES), list(shapes))


@compiled(donate_argnums=0)
def _copy_tokens(pool: Pool, slots: jax.Array) -> Pool:
  """Copies the slots [B, 0, :] of a pool to the slots [B, 1, :], where those are not -1."""

  def copy(pages: jax.Array, slots: jax.Array) -> jax.Array:
    flat = pages.reshape(len(pages), -1, pages.shape[-1])
    targets = jnp.where(slots[1] < 0, flat.shape[1], slots[1])
    return flat.at[:, targets].set(flat[:, slots[0]], mode="drop").reshape(pages.shape)

  return jax.tree.map(lambda x: constrain(jax.vmap(copy)(x, slots), *POOL_AXES), pool)


@compiled()
def _gather_pages(pool: Pool, kept: jax.Array) -> Pool:
  take = jax.vmap(functools.partial(jnp.take, axis=1, mode="clip"))
  return jax.tree.map(lambda x: constrain(take(x, kept), *POOL_AXES), pool)
