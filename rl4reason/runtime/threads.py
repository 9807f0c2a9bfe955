"""A threaded `map`, for work that mostly waits on other processes or on servers."""

import collections
import queue
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from typing import Any


def in_parallel(
  function: Callable[[Any], Any], items: Iterable[Any], threads: int
) -> Generator[Any]:
  """Yields `function(item)` for each item, in order, computing several at a time on threads.

  It reads at most 4 * `threads` items ahead. Unlike a `ThreadPoolExecutor`'s, its threads are
  daemons, so a request that hangs does not keep the process from exiting.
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
