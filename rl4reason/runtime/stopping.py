"""Turns SIGTERM and Ctrl-C into a stop at a point where the run can be saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from rl4reason.runtime import hosts


class Stopped(KeyboardInterrupt):
  """A signal ended the run. No `except Exception` in a user's reward can swallow this."""

  def __init__(self, signal_number: int) -> None:
    super().__init__(f"Stopped by {signal.Signals(signal_number).name}.")
    self.exit_status = 128 + signal_number


class StopRequest:
  """Holds a signal back while state is changing. A second Ctrl-C is never held back."""

  def __init__(self) -> None:
    self._signal: int | None = None
    self._at_once = False

  @contextlib.contextmanager
  def listening(self) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGTERM, signal.SIGINT) if is_main else ()
    previous = {number: signal.signal(number, self._receive) for number in signals}
    try:
      yield
    finally:
      for number, handler in previous.items():
        signal.signal(number, handler)

  @contextlib.contextmanager
  def interruptible(self) -> Iterator[None]:
    """Marks work that changes no saved state, and so is dropped as soon as a signal comes.

    Several hosts must stop at the same place, so they stop only on entering, if any has a signal.
    """
    self._at_once = hosts.count() == 1
    try:
      if number := next(filter(None, hosts.gather(self._signal)), None):
        raise Stopped(number)
      yield
    finally:
      self._at_once = False

  def _receive(self, number: int, frame: FrameType | None) -> None:
    if number == self._signal == signal.SIGINT:
      raise KeyboardInterrupt
    self._signal = number
    if self._at_once:
      self._at_once = False
      raise Stopped(number)
