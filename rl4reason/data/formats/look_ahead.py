"""Lets a reader decide how to read a row by looking at the rows that follow it."""

import collections
from collections.abc import Iterable, Iterator
from typing import Any

from rl4reason.data.formats import Row
from rl4reason.runtime.errors import UserError


class LookAhead:
  """An iterator that can peek at coming rows. A bad row raises only when it is reached."""

  def __init__(self, rows: Iterable[Row]) -> None:
    self._rows, self._seen = iter(rows), collections.deque[Row]()
    self._fault: UserError | None = None

  def __iter__(self) -> Iterator[Row]:
    while True:
      while self._seen:
        yield self._seen.popleft()
      if self._fault:
        raise self._fault
      if (row := next(self._rows, None)) is None:
        return
      yield row

  def upcoming(self) -> Iterator[dict[str, Any]]:
    """Yields the rows that iteration has not reached, and keeps them for it."""
    yield from [row for _, row in self._seen]
    try:
      for entry in self._rows:
        self._seen.append(entry)
        yield entry[1]
    except UserError as fault:
      self._fault = fault
