"""Calls into the user's own code, such as a reward, which may fail, exit or hang."""

import dataclasses
import logging
import sys
import threading
import time
import traceback
from types import TracebackType

from rl4reason.runtime.errors import TaskError, UserError, where_raised

PATIENCE_SECONDS = 30.0  # A call that takes longer is reported, and again at twice that time.

_log = logging.getLogger(__name__)
_running: dict[int, "UserCode"] = {}  # By thread.
_WATCHER = "rl4reason-user-code"


@dataclasses.dataclass
class UserCode:
  """A context in which any failure becomes a `TaskError`, and a long wait is reported."""

  part: str  # Its name in messages, such as "reward" or "guide".
  example: object = None

  def __enter__(self) -> None:
    self._started, self._patience = time.monotonic(), PATIENCE_SECONDS
    _running[threading.get_ident()] = self
    if not any(thread.name == _WATCHER for thread in threading.enumerate()):
      threading.Thread(target=_watch, name=_WATCHER, daemon=True).start()

  def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
    _running.pop(threading.get_ident(), None)
    if error is None or isinstance(error, KeyboardInterrupt | BrokenPipeError):
      return
    if self.part == "guide" and isinstance(error, UserError):
      raise TaskError(str(error)) from error
    raise TaskError(
      f"The {self.part} raised {where_raised(error)}{self._place()}. "
      "Fix it and run the same command again."
    ) from error

  def report_if_slow(self, thread: int) -> None:
    """Logs the line that the call has reached, each time that its duration has doubled."""
    seconds, frame = time.monotonic() - self._started, sys._current_frames().get(thread)
    if seconds > self._patience and frame:
      self._patience = 2 * seconds
      lines = (f"{x.filename}, line {x.lineno}" for x in traceback.extract_stack(frame, 3))
      _log.warning(
        "The %s has been running for %.0f s%s, and is at %s. Ctrl-C saves and stops.",
        *(self.part, seconds, self._place(), " -> ".join(lines)),
      )

  def _place(self) -> str:
    return "" if self.example is None else f" on the example {self.example}"


def _watch() -> None:
  while True:
    time.sleep(min(1.0, PATIENCE_SECONDS))
    for thread, call in _running.copy().items():
      call.report_if_slow(thread)
