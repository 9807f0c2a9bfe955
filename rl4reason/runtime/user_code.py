"""Calls into the user's own code, such as a reward, which may fail, exit or hang."""

import asyncio
import dataclasses
import logging
import sys
import threading
import time
import traceback
from types import TracebackType

from rl4reason.runtime.errors import TaskError, UserError, where_raised

PATIENCE_SECONDS = 30.0  # A call that takes longer is reported, and again at twice that time.

_MORE_TIME = "Fix it or raise sampling.call_seconds, and run the same command again."

_log = logging.getLogger(__name__)
_running: dict[int, "UserCode"] = {}  # By id, the oldest first.
_watcher: threading.Thread | None = None


@dataclasses.dataclass
class UserCode:
  """A context in which any failure becomes a `TaskError`, and a long wait is reported."""

  part: str  # Its name in messages, such as "reward" or "guide".
  example: object = None

  def __enter__(self) -> "UserCode":
    global _watcher
    self._started, self._patience = time.monotonic(), PATIENCE_SECONDS
    self.thread: int | None = threading.get_ident()  # The one that runs the code, if any does.
    _running[id(self)] = self
    if not (_watcher and _watcher.is_alive()):
      _watcher = threading.Thread(target=_watch, name="rl4reason-user-code", daemon=True)
      _watcher.start()
    return self

  def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
    _running.pop(id(self), None)
    if not error or isinstance(error, KeyboardInterrupt | BrokenPipeError | asyncio.CancelledError):
      return
    if isinstance(error, OutOfTime):
      raise TaskError(f"The {self.part} {error}{self._place()}. {_MORE_TIME}") from None
    if self.part == "guide" and isinstance(error, UserError):
      raise TaskError(str(error)) from error
    raise TaskError(
      f"The {self.part} raised {where_raised(error)}{self._place()}. "
      "Fix it and run the same command again."
    ) from error

  def report_if_slow(self) -> None:
    """Logs the line that the call has reached, each time that its duration has doubled."""
    seconds, frame = time.monotonic() - self._started, sys._current_frames().get(self.thread or 0)
    if seconds > self._patience:
      self._patience = 2 * seconds
      stack = traceback.extract_stack(frame, 3) if frame else []
      lines = " -> ".join(f"{x.filename}, line {x.lineno}" for x in stack)
      _log.warning(
        "The %s has been running for %.0f s%s%s. Ctrl-C saves and stops.",
        *(self.part, seconds, self._place(), lines and f", and is at {lines}"),
      )

  def _place(self) -> str:
    return "" if self.example is None else f" on the example {self.example}"


class OutOfTime(Exception):
  """A call has passed its time limit. The text completes a sentence about the caller."""

  def __init__(self, seconds: float) -> None:
    super().__init__(f"gave no answer in {seconds:g} s")


def _watch() -> None:
  while True:
    time.sleep(min(1.0, PATIENCE_SECONDS))
    # Hundreds of rollouts may wait for one server, so only each part's oldest call is reported.
    for call in {x.part: x for x in reversed(_running.copy().values())}.values():
      call.report_if_slow()
