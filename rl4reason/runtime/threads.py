"""Threads for work that mostly waits: a threaded `map`, and event loops for `async def` code.

An event loop lasts as long as the process, since a client such as aiohttp's is tied to the loop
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
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable
from concurrent.futures import Future
from typing import Any, Literal, TypeVar

T = TypeVar("T")

MAX_CONCURRENT = 256

_loops: dict[tuple[int, str], asyncio.AbstractEventLoop] = {}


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
  return asyncio.run_coroutine_threadsafe(_in_turn(value, _turns(os.getpid())), loop_of("user"))


def loop_of(owner: Literal["user", "library"]) -> asyncio.AbstractEventLoop:
  """Returns the loop for users' `async` code, or the library's, which that code cannot block."""
  return _loop(os.getpid(), owner)


def wait_for(work: Coroutine[Any, Any, T]) -> T:
  """Runs a coroutine on the library's loop, and returns its result. A signal cancels it."""
  future = asyncio.run_coroutine_threadsafe(work, loop_of("library"))
  try:
    return future.result()
  finally:
    future.cancel()


class Worker:
  """A thread that makes blocking calls in order. One that hangs lets the process exit."""

  def __init__(self) -> None:
    self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = (
      queue.SimpleQueue()
    )
    threading.Thread(target=_work, args=(self._jobs,), daemon=True).start()

  def submit(self, function: Callable[[], Any]) -> Future[Any]:
    """Queues a call, and returns the future of its result."""
    self._jobs.put((future := Future[Any](), function))
    return future

  def stop(self) -> None:
    """Ends the thread after the calls that it was given."""
    self._jobs.put(None)


async def in_thread(function: Callable[[], Any]) -> Any:
  """Awaits a blocking call. Unlike `asyncio.to_thread`, one that hangs lets the process exit."""
  future = (worker := Worker()).submit(function)
  worker.stop()
  return await asyncio.wrap_future(future)


def _work(jobs: Any) -> None:
  for future, function in iter(jobs.get, None):
    if future.set_running_or_notify_cancel():
      try:
        future.set_result(function())
      except BaseException as error:
        future.set_exception(error)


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
def _turns(pid: int) -> asyncio.Semaphore:
  return asyncio.Semaphore(MAX_CONCURRENT)


def _loop(pid: int, owner: str) -> asyncio.AbstractEventLoop:
  """Starts a loop of the process `pid`, once. A forked child has none of its parent's threads."""
  if (pid, owner) not in _loops and _loops.setdefault(
    (pid, owner), new := asyncio.new_event_loop()
  ) is new:
    threading.Thread(target=new.run_forever, name=f"rl4reason-{owner}", daemon=True).start()
  return _loops[pid, owner]


def in_parallel(
  function: Callable[[Any], Any], items: Iterable[Any], threads: int
) -> Generator[Any]:
  """Yields `function(item)` for each item, in order, computing several at a time on threads.

  It reads at most 4 * `threads` items ahead. Unlike a `ThreadPoolExecutor`'s, its threads are
  daemons, so a request that hangs does not keep the process from exiting.
  """
  jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
  waiting: collections.deque[Future[Any]] = collections.deque()
  try:
    for number, item in enumerate(items):
      if number < threads:
        threading.Thread(target=_work, args=(jobs,), daemon=True).start()
      waiting.append(Future())
      jobs.put((waiting[-1], functools.partial(function, item)))
      if len(waiting) >= 4 * threads:
        yield waiting.popleft().result()
    while waiting:
      yield waiting.popleft().result()
  finally:
    for future in waiting:
      future.cancel()
    for _ in range(threads):
      jobs.put(None)
