"""Readers of file formats. Each yields rows as dicts, with where each was found."""

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rl4reason.runtime.errors import UserError

Row = tuple[str, dict[str, Any]]
HeaderScore = Callable[[Sequence[str]], int]  # How many of the needed fields some names cover.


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
