"""Decides which rows run on each data shard. It counts tokens, and never looks at a clock."""

import collections
import dataclasses
from collections.abc import Callable

from rl4reason.sampling.decoding.pages import PageAllocator, prefix_pages
from rl4reason.sampling.decoding.rows import Row


@dataclasses.dataclass
class Shard:
  """The rows of one data shard. Each list is in order of age, the oldest first.

  Attributes:
    allocator: hands out its pages.
    running: the rows that have a slot.
    waiting: those that are next for one. A row that goes on from an earlier turn has a cache.
    parked: finished rows whose caches are kept, while a tool or an environment answers them.
  """

  allocator: PageAllocator
  running: list[Row] = dataclasses.field(default_factory=list)
  waiting: collections.deque[Row] = dataclasses.field(default_factory=collections.deque)
  parked: list[Row] = dataclasses.field(default_factory=list)

  def idle(self) -> list[Row]:
    """Returns the rows that have a cache and no slot, with the last to be needed at the end."""
    return [row for row in (*self.waiting, *self.parked) if row.cache]

  def release(self, row: Row) -> None:
    """Frees a row's pages."""
    if row.cache:
      self.allocator.release(row.cache)
    row.cache = None


@dataclasses.dataclass
class Scheduler:
  """Refills each shard's row slots from one queue, and evicts rows when its pages run out.

  Attributes:
    shards: the data shards.
    max_rows: the row slots of a shard.
    capacity: the pages of a shard. A row that runs alone may exceed it.
    chunk_steps: every running row gets room for this many more tokens.
    is_exclusive: whether a shard can run only one member at a time.
    has_states: whether each cache takes one of `max_rows` recurrent states, also when idle.
    evictions: how many rows have lost their cache so far.
  """

  shards: list[Shard]
  max_rows: int
  capacity: int
  chunk_steps: int
  is_exclusive: bool
  has_states: bool = False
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

  def park_finished(self) -> None:
    """Frees the slots of the rows that have finished. They keep their pages until `remove`."""
    for shard in self.shards:
      shard.parked += [row for row in shard.running if row.finish]
      shard.running = [row for row in shard.running if not row.finish]

  def resume(self, row: Row, earlier: Row) -> bool:
    """Lets `row` go on from the cache of a parked one, if it can, and removes that one."""
    shard = next((shard for shard in self.shards if earlier in shard.parked), None)
    if shard and row.take_cache_of(earlier):
      # It goes before the rows that have no cache yet, so that few caches lie idle.
      shard.waiting.insert(sum(bool(x.cache) for x in shard.waiting), row)
    self.remove(earlier)
    return bool(row.cache)

  def remove(self, row: Row) -> None:
    """Forgets a row, wherever it is."""
    for shard in self.shards:
      for rows in (shard.parked, shard.running, shard.waiting):
        if row in rows:
          rows.remove(row)
          shard.release(row)
          return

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
      is_short = needed and allocator.in_use + needed > self.capacity
      if is_short and (idle := shard.idle()):
        self._evict(shard, idle[-1])
      elif is_short and len(shard.running) > 1:
        self._evict(shard, shard.running[-1])
        shard.waiting.appendleft(shard.running.pop())
      else:
        allocator.reserve(row.cache, self._length_after_chunk(row))
        index += 1

  def _admit(self, shard: Shard) -> None:
    allocator, running = shard.allocator, shard.running
    while shard.waiting and len(running) < self.max_rows:
      row, length = shard.waiting[0], self._length_after_chunk(shard.waiting[0])
      if self.is_exclusive and running and running[0].call.member != row.call.member:
        return
      if row.cache:
        prefix, needed = [], allocator.pages_to_reserve(row.cache, length)
      else:
        prefix = prefix_pages(row.segments, allocator.page_size, row.call.member)
        needed = allocator.pages_to_open(prefix, length)
      # Each running row keeps a page in hand, or the newcomer would soon be evicted again.
      is_short = allocator.in_use + needed + len(running) > self.capacity
      if is_short and running:
        return
      if is_short or self.has_states:
        idle = [x for x in shard.idle() if x is not row]
        if idle and (is_short or len(running) + len(idle) >= self.max_rows):
          self._evict(shard, idle[-1])
          continue
      row.cache = row.cache or allocator.open(prefix)
      allocator.reserve(row.cache, length)
      running.append(shard.waiting.popleft())

  def _evict(self, shard: Shard, row: Row) -> None:
    shard.release(row)
    self.evictions += 1

  def _length_after_chunk(self, row: Row) -> int:
    return row.length - 1 + min(row.room, self.chunk_steps)
