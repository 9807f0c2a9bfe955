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
from rl4reason.models.attention.packing import bucket, power_of_two
from rl4reason.models.attention.paged import POOL_AXES, PagedView, Pool, Reads
from rl4reason.models.model import Model
from rl4reason.models.precision import storage_dtype
from rl4reason.sampling.decoding.pages import PageAllocator, RowCache
from rl4reason.sampling.decoding.sizes import Tuning

CACHE_SHARE = 0.75  # Of the free memory. The programs' temporary arrays need the rest.

_MIN_PAGES, _MIN_TABLE, _MIN_SHARED_READS = 64, 8, 16
_MIN_READERS, _MAX_READERS = 8, 32  # The rows that one read of a shared page serves.
# Up to these sizes, a pool and a table start large enough for every row to reach its limit.
_UPFRONT_BYTES, _UPFRONT_TABLE = 2**28, 32
_GATHERED_BYTES = 2**19  # Of one layer's pages at a time, which then stay in a CPU's own cache.


class Span(NamedTuple):
  """Consecutive tokens of a row that a program is about to compute."""

  cache: RowCache
  start: int
  size: int


class KVCache:
  """Holds `pools`, one for each layer, which grow on demand up to `capacity` pages a shard."""

  def __init__(self, model: Model, tuning: Tuning) -> None:
    self._model, self._tuning = model, tuning
    self.allocators = [
      PageAllocator(tuning.page_size) for _ in range(shard_count(model.mesh, "batch"))
    ]
    self._page_bytes = 2 * model.decoder.arch.layers * bytes_per_device(self.pool_shape(1))
    budget = tuning.cache_bytes or int(CACHE_SHARE * free_memory_bytes(model.mesh))
    self.capacity = budget // self._page_bytes
    self.pools: list[Pool] = []
    # These sizes are compiled into the programs, so they change seldom.
    self._pages, self._table, self._shared_reads = 0, _MIN_TABLE, _MIN_SHARED_READS
    self._readers = _MIN_READERS

  def pool_shape(self, pages: int) -> jax.ShapeDtypeStruct:
    """Returns the shape and sharding [B, K, P, S, H] of one layer's keys or values."""
    mesh, decoder = self._model.mesh, self._model.decoder
    arch, page_size = decoder.arch, self._tuning.page_size
    shape = len(self.allocators), arch.kv_heads, pages, page_size, arch.head_width
    dtype = storage_dtype(decoder.dtype)
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding(mesh, shape, POOL_AXES))

  def fit(self, rows: Sequence[Sequence[tuple[RowCache, int]]], group_size: int) -> None:
    """Grows or shrinks the pool on the devices so that it holds the pages handed out so far.

    The arguments are those of `choose_sizes`.
    """
    before = self._pages
    pages = self.choose_sizes(rows, group_size)
    if not self.pools:
      layers = self._model.decoder.arch.layers
      self.pools = _zeros(layers, self.pool_shape(pages))
    elif pages != before:
      kept = np.zeros((len(self.allocators), pages), np.int32)
      for shard, allocator in enumerate(self.allocators):
        places = allocator.compact() if pages < before else range(before)
        kept[shard, : len(places)] = places
      kept = put_batch(self._model.mesh, kept)
      # A layer at a time, so that the old and the new pool never both exist in full.
      for layer, pool in enumerate(self.pools):
        self.pools[layer] = jax.block_until_ready(_gather_pages(pool, kept))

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
    self._shared_reads = max(self._shared_reads, power_of_two(most_shared))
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
    reads = own.replace(pages=None) if in_place else own, shared
    return dataclasses.replace(self._view(spans, steps, table), reads=reads)

  def choose_sizes(self, rows: Sequence[Sequence[tuple[RowCache, int]]], group_size: int) -> int:
    """Sizes the pool and the tables for the pages handed out so far, and returns the pool's pages.

    Args:
      rows: for each shard, its rows' caches, each with the length that it may reach in this turn.
      group_size: the most rows that a group has had.
    """
    longest = most = 0
    for allocator, own in zip(self.allocators, rows, strict=True):
      more = [min(allocator.pages_to_reserve(*row), _UPFRONT_TABLE) for row in own]
      most = max(most, allocator.in_use + sum(more))
      for (cache, _), count in zip(own, more, strict=True):
        longest = max(longest, len(cache.pages), min(len(cache.pages) + count, _UPFRONT_TABLE))
    self._table = max(self._table, power_of_two(longest))
    self._readers = max(self._readers, min(power_of_two(group_size), _MAX_READERS))
    self._pages = self._pool_size(most)
    return self._pages

  def _pool_size(self, most: int) -> int:
    """Returns the pages to have now, given the `most` that the running rows may come to need."""
    extent = max(allocator.extent for allocator in self.allocators)
    if self._tuning.reads_whole_pool:
      # Reading pages that take less than an eighth of the weights' bytes costs next to nothing.
      weights = layer_weights(self._model.decoder.arch) * self.pool_shape(1).dtype.itemsize
      unit = max(_MIN_PAGES, power_of_two(weights // 8 // self._page_bytes))
      in_use = max(allocator.in_use for allocator in self.allocators)
      if 2 * bucket(in_use, unit) <= self._pages:
        return bucket(in_use, unit)
      wanted = bucket(extent, unit)
    else:
      wanted = power_of_two(max(extent, _MIN_PAGES, min(most, _UPFRONT_BYTES // self._page_bytes)))
    if extent <= self._pages:
      return self._pages
    # A single row may need more than the capacity, and is then given it.
    return min(wanted, self.capacity) if extent <= self.capacity else bucket(extent, 8)

  def _reads(self, count: int, width: int) -> Any:
    """Returns an empty list of `count` reads for each shard."""
    shape = len(self.allocators), count
    per_layer = self._page_bytes // self._model.decoder.arch.layers
    at_once = power_of_two(_GATHERED_BYTES // per_layer // math.isqrt(width))
    block = None if self._tuning.reads_whole_pool else at_once
    return Reads(np.full(shape, -1, np.int32), np.zeros((*shape, width), np.int32), block)

  def _split_reads(self, spans: Sequence[Span]) -> tuple[list[Any], list[Any]]:
    """Divides the rows' pages into those that one row reads and those that several share.

    Returns:
      A (page, row, column) for each of the former and a (page, column, rows) for each read of the
      latter, where `column` is the page's place in its rows' tables.
    """
    alone, by_page = [], collections.defaultdict(list)
    for row, span in enumerate(spans):
      for column, page in enumerate(span.cache.pages):
        if page.readers == 1:
          alone.append((page.index, row, column))
        else:
          by_page[page.index, column].append(row)
    together = [
      (page, column, rows[first : first + self._readers])
      for (page, column), rows in by_page.items()
      for first in range(0, len(rows), self._readers)
    ]
    return alone, together

  def _view(self, spans: Sequence[Sequence[Span]], tokens: int, table: np.ndarray) -> PagedView:
    """Returns a view with this table, in which each span has up to `tokens` tokens to store."""
    slots = np.full((*table.shape[:2], tokens), -1, np.int32)
    firsts = np.zeros((*table.shape[:2], 1), np.int32)
    for shard, own in enumerate(spans):
      for row, (cache, start, count) in enumerate(own):
        firsts[shard, row] = start
        for page in reversed(cache.pages):
          if page.end <= start:
            break
          low, high = max(page.start, start), min(page.end, start + count)
          if low < high:
            offset = page.index * self._tuning.page_size - page.start
            slots[shard, row, low - start : high - start] = range(offset + low, offset + high)
    starts, ends = np.stack([allocator.spans(self._pages) for allocator in self.allocators], 1)
    return PagedView(slots, firsts + np.arange(tokens, dtype=np.int32), starts, ends, table)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _zeros(layers: int, like: jax.ShapeDtypeStruct) -> list[Pool]:
  zeros = constrain(jnp.zeros(like.shape, like.dtype), *POOL_AXES)
  return [(zeros, zeros)] * layers


@compiled()
def _gather_pages(pool: Pool, kept: jax.Array) -> Pool:
  take = jax.vmap(functools.partial(jnp.take, axis=1, mode="clip"))
  return jax.tree.map(lambda x: constrain(take(x, kept), *POOL_AXES), pool)
