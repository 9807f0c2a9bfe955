"""Work that waits on other processes or servers, several items at a time."""

import collections
import queue
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from typing import Any


def in_parallel(
  function: Callable[[Any], Any], items: Iterable[Any], threads: int
) -> Generator[Any]:
  """`map` on threads, in order, reading only a little ahead.

  Unlike an executor's, these threads do not hold up an exit while a request hangs.
  """
  jobs: queue.SimpleQueue[tuple[Future[Any], Any] | None] = queue.SimpleQueue()
  waiting: collections.deque[Future[Any]] = collections.deque()

  def work() -> None:
    for future, item in iter(jobs.get, None):
      if future.set_running_or_notify_cancel():
        try:
          future.set_result(function(item))
        except BaseException as error:
          future.set_exception(error)

  try:
    for number, item in enumerate(items):
      if number < threads:
        threading.Thread(target=work, daemon=True).start()
      waiting.append(Future())
      jobs.put((waiting[-1], item))
      if len(waiting) >= 4 * threads:
        yield waiting.popleft().result()
    while waiting:
      yield waiting.popleft().result()
  finally:
    for future in waiting:
      future.cancel()
    for _ in range(threads):
      jobs.put(None)
