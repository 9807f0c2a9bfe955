"""Decides which rows run on each data shard. It counts tokens, and never looks at a clock."""

import collections
import dataclasses
from collections.abc import Callable

from rl4reason.sampling.decoding.pages import PageAllocator, prefix_pages
from rl4reason.sampling.decoding.rows import Row


@dataclasses.dataclass
class Shard:
  """The rows of one data shard. Both lists are in order of age, the oldest first."""

  allocator: PageAllocator
  running: list[Row] = dataclasses.field(default_factory=list)
  waiting: collections.deque[Row] = dataclasses.field(default_factory=collections.deque)


@dataclasses.dataclass
class Scheduler:
  """Refills each shard's row slots from one queue, and evicts rows when its pages run out.

  Attributes:
    shards: the data shards.
    max_rows: the row slots of a shard.
    capacity: the pages of a shard. A row that runs alone may exceed it.
    chunk_steps: every running row gets room for this many more tokens.
    is_exclusive: whether a shard can run only one member at a time.
    evictions: how many rows have lost their cache so far.
  """

  shards: list[Shard]
  max_rows: int
  capacity: int
  chunk_steps: int
  is_exclusive: bool
  evictions: int = 0

  def schedule(self, take: Callable[[], list[Row]]) -> None:
    """Prepares the next chunk. `take` removes and returns the queue's next rows, if it has any."""
    for shard in self.shards:
      self._make_room(shard)
      self._admit(shard)
    while open_shards := [shard for shard in self.shards if self._is_open(shard)]:
      if not (rows := take()):
        break
      shard = min(open_shards, key=lambda shard: len(shard.running))
      shard.waiting.extend(rows)
      self._admit(shard)

  def remove_finished(self) -> list[Row]:
    """Frees the slots and the pages of the rows that have finished, and returns those rows."""
    finished = []
    for shard in self.shards:
      for row in [row for row in shard.running if row.rollout.finish]:
        self._remove(shard, row)
        finished.append(row)
    return finished

  def _is_open(self, shard: Shard) -> bool:
    slots = 1 if self.is_exclusive else self.max_rows
    return not shard.waiting and len(shard.running) < slots

  def _make_room(self, shard: Shard) -> None:
    """Reserves the chunk's pages, oldest row first. An evicted row is prefilled again later."""
    allocator, index = shard.allocator, 0
    while index < len(shard.running):
      row = shard.running[index]
      assert row.cache
      needed = allocator.pages_to_reserve(row.cache, self._length_after_chunk(row))
      if needed and allocator.in_use + needed > self.capacity and len(shard.running) > 1:
        youngest = shard.running[-1]
        self._remove(shard, youngest)
        shard.waiting.appendleft(youngest)
        self.evictions += 1
      else:
        allocator.reserve(row.cache, self._length_after_chunk(row))
        index += 1

  def _admit(self, shard: Shard) -> None:
    allocator = shard.allocator
    while shard.waiting and len(shard.running) < self.max_rows:
      row = shard.waiting[0]
      prefix = prefix_pages(row.segments, allocator.page_size, row.request.member)
      needed = allocator.pages_to_open(prefix, self._length_after_chunk(row))
      # Each running row keeps a page in hand, or the newcomer would soon be evicted again.
      if shard.running and allocator.in_use + needed + len(shard.running) > self.capacity:
        return
      row.cache = allocator.open(prefix)
      allocator.reserve(row.cache, self._length_after_chunk(row))
      shard.running.append(shard.waiting.popleft())

  def _remove(self, shard: Shard, row: Row) -> None:
    assert row.cache
    shard.allocator.release(row.cache)
    shard.running.remove(row)
    row.cache = None

  def _length_after_chunk(self, row: Row) -> int:
    return row.length - 1 + min(row.room, self.chunk_steps)
