"""Threads for work that mostly waits: a threaded `map`, and one event loop for `async def` code.

The event loop lasts as long as the process, since a client such as aiohttp's is tied to the loop
that it first ran on. It also works where the caller has a loop already, as in a notebook.
"""

import asyncio
import collections
import concurrent.futures
import functools
import inspect
import os
import queue
import threading
from collections.abc import Awaitable, Callable, Generator, Iterable
from concurrent.futures import Future
from typing import Any

MAX_CONCURRENT = 256


def is_async(function: Any) -> bool:
  """Returns whether `function` is an `async def`, or an object that is called through one."""
  return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
    type(function).__call__
  )


def start(value: Any) -> "concurrent.futures.Future[Any]":
  """Begins to await `value`, and returns its future. Any other value gives a finished future."""
  future = concurrent.futures.Future[Any]()
  if not inspect.isawaitable(value):
    future.set_result(value)
    return future
  loop, turns = _loop(os.getpid())
  return asyncio.run_coroutine_threadsafe(_in_turn(value, turns), loop)


async def in_thread(function: Callable[[], Any]) -> Any:
  """Awaits a blocking call. Unlike `asyncio.to_thread`, one that hangs lets the process exit."""
  future = concurrent.futures.Future[Any]()

  def call() -> None:
    if future.set_running_or_notify_cancel():
      try:
        future.set_result(function())
      except BaseException as error:
        future.set_exception(error)

  threading.Thread(target=call, daemon=True).start()
  return await asyncio.wrap_future(future)


async def _in_turn(awaitable: Awaitable[Any], turns: asyncio.Semaphore) -> Any:
  try:
    async with turns:
      return await awaitable
  except SystemExit as error:  # It would end the loop, and leave its caller waiting for ever.
    raise RuntimeError(f"it called sys.exit({error.code!r})") from error
  finally:
    if inspect.iscoroutine(awaitable):
      awaitable.close()  # It may have been cancelled before its turn.


@functools.cache
def _loop(pid: int) -> tuple[asyncio.AbstractEventLoop, asyncio.Semaphore]:
  """Starts the loop of the process `pid`. A forked child has none of its parent's threads."""
  loop = asyncio.new_event_loop()
  threading.Thread(target=loop.run_forever, name="rl4reason-async", daemon=True).start()
  return loop, asyncio.Semaphore(MAX_CONCURRENT)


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
