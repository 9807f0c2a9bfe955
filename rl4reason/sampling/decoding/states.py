"""Keeps track, on the host, of whose recurrent state each slot of one shard's pool holds.

A state cannot be cut back or shared as pages can. So the state after a group's prompt is kept as a
snapshot, which the group's other rows copy. A row whose turn is cut short starts again from it.
"""

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rl4reason.sampling.decoding.pages import RowCache
from rl4reason.sampling.decoding.rows import Row

_ROWS_PER_SNAPSHOT = 8


class Move(NamedTuple):
  """Takes the state in slot `source`, advances it over `tokens`, and writes it to slot `target`.

  A `source` of -1 is a state of zeros. With no tokens, the move is a copy.
  """

  tokens: range
  source: int
  target: int


def slots_for(rows: int) -> int:
  """Returns the size of a pool that has room for these rows and for their snapshots."""
  return rows + 1 + rows // _ROWS_PER_SNAPSHOT


class StateSlots:
  """Gives each row a slot, and keeps the snapshots that were used last."""

  def __init__(self) -> None:
    self._snapshots = collections.OrderedDict[tuple[int, bytes], int]()
    self._owners: set[RowCache] = set()

  def owners(self, running: Iterable[RowCache]) -> set[RowCache]:
    """Returns the caches that need a slot: the running rows', and any that is kept for later."""
    self._owners = {cache for cache in self._owners if cache.pages}.union(running)
    return self._owners

  def catch_up(self, rows: Sequence[Row], room: int, block: int) -> list[list[Move]]:
    """Returns the moves that bring each row's state up to its last token. They must run in order.

    Args:
      rows: all the shard's running rows, oldest first.
      room: the rows that the pool was sized for.
      block: the most tokens that one move may read.
    """
    owners = self.owners(row.cache for row in rows if row.cache)
    taken = {cache.slot for cache in owners} | set(self._snapshots.values())
    free, found = (slot for slot in itertools.count() if slot not in taken), []
    for row in rows:
      cache = row.cache
      assert cache
      shared, key = len(row.segments[0]), (row.call.member, row.segments[0].tobytes())
      if cache.slot is not None and cache.state_length == cache.length:
        source, start = cache.slot, cache.length
      elif key in self._snapshots and cache.length >= shared:
        self._snapshots.move_to_end(key)
        source, start = self._snapshots[key], shared
      else:
        source, start = -1, 0
      cache.slot = slot = next(free) if cache.slot is None else cache.slot
      cache.state_length, moves = row.length - 1, []
      for first, end in itertools.pairwise([start, max(start, shared), row.length - 1]):
        for low in range(first, end, block):
          moves.append(Move(range(low, min(low + block, end)), source, slot))
          source = slot
        if first < end == shared and key not in self._snapshots:
          is_full = room + len(self._snapshots) >= slots_for(room)
          self._snapshots[key] = self._snapshots.popitem(last=False)[1] if is_full else next(free)
          moves.append(Move(range(0), slot, self._snapshots[key]))
      found.append(moves if source == slot else [Move(range(0), source, slot)])
    return found
