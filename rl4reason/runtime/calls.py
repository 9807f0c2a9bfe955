"""Awaits the user's functions, blocking or `async def`, under a time limit."""

import asyncio
import contextlib
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

from rl4reason.runtime import threads
from rl4reason.runtime.user_code import OutOfTime, UserCode

GRACE_SECONDS = 5.0  # For a call that has been cancelled to clean up, or to return.


class Caller:
  """Makes one rollout's calls. Await them on the library's loop.

  The blocking ones share a thread and run in order, as a browser or SQLite requires.
  """

  def __init__(self, seconds: float | None) -> None:
    self._seconds = seconds
    self._worker: threads.Worker | None = None

  async def call(
    self, function: Callable[[], Any], *, is_async: bool = False, watch: UserCode | None = None
  ) -> Any:
    """Returns `function()`, awaited if need be, or raises `OutOfTime`.

    Args:
      function: takes no arguments.
      is_async: runs it on the user's event loop, though it is no `async def`.
      watch: is told which thread runs it.
    """
    watch = watch or UserCode("")
    watch.thread = None

    def blocking() -> Any:
      watch.thread = threading.get_ident()
      return function()

    if is_async or threads.is_async(function):
      return await self._result(*_on_user_loop(function))
    worker = self._worker = self._worker or threads.Worker()
    future = worker.submit(blocking)
    try:
      value = await self._result(future, future.cancel)
    finally:
      if not future.done() and worker is self._worker:  # The thread is stuck, so it is given up.
        self.close()
    return (
      await self._result(*_on_user_loop(lambda: value)) if inspect.isawaitable(value) else value
    )

  def close(self) -> None:
    """Ends the thread of the blocking calls."""
    if self._worker:
      self._worker.stop()
    self._worker = None

  async def _result(self, future: Future[Any], cancel: Callable[[], Any]) -> Any:
    ended, loop = asyncio.Event(), asyncio.get_running_loop()
    future.add_done_callback(lambda _: loop.call_soon_threadsafe(ended.set))
    try:
      async with asyncio.timeout(self._seconds):
        await ended.wait()
    except (TimeoutError, asyncio.CancelledError) as error:
      cancel()
      with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(ended.wait(), min(GRACE_SECONDS, self._seconds or GRACE_SECONDS))
      if isinstance(error, TimeoutError):
        raise OutOfTime(self._seconds or 0) from None
      raise
    if not isinstance(fault := future.exception(), Exception | None):
      # On an event loop, SystemExit would end every rollout, and leave the sampler waiting.
      raise RuntimeError(f"it ended with {fault!r}").with_traceback(fault.__traceback__)
    return future.result()


async def to_the_end(work: Awaitable[Any]) -> Any:
  """Awaits `work`, such as a `close`. A cancellation takes effect only once it is over."""
  task = asyncio.ensure_future(work)
  try:
    return await asyncio.shield(task)
  except asyncio.CancelledError:
    await asyncio.gather(task, return_exceptions=True)
    raise


def _on_user_loop(function: Callable[[], Any]) -> tuple[Future[Any], Callable[[], Any]]:
  """Returns a future that is done only when the call has cleaned up, and a way to cancel it."""
  future = Future[Any]()

  async def run() -> None:
    try:
      value = function()
      future.set_result(await value if inspect.isawaitable(value) else value)
    except BaseException as error:
      future.set_exception(error)

  return future, asyncio.run_coroutine_threadsafe(run(), threads.loop_of("user")).cancel
