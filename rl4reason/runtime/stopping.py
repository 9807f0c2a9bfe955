"""Turns a signal that would end the process into a stop at a point where the run can be saved."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from rl4reason.runtime import hosts

# Schedulers send the last three before a time limit. They are left to a program that handles them.
_ALWAYS = (signal.SIGTERM, signal.SIGINT)
_UNLESS_HANDLED = (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)

_replaced: dict[int, Any] = {}  # The handlers that were in place before a run began to listen.
_forking = threading.local()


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
    """Takes over the signals for the block. Under nohup, SIGHUP stays ignored."""
    if threading.current_thread() is not threading.main_thread() or _replaced:
      yield
      return
    unhandled = [x for x in _UNLESS_HANDLED if signal.getsignal(x) == signal.SIG_DFL]
    _replaced.update({x: signal.signal(x, self._receive) for x in (*_ALWAYS, *unhandled)})
    try:
      yield
    finally:
      _restore_handlers()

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


def _restore_handlers() -> None:
  while _replaced:
    number, handler = _replaced.popitem()
    signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _before_fork() -> None:
  # A signal that reached the child before its handlers were restored would be lost.
  _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(_replaced))


def _after_fork() -> None:
  signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
  """A reward's `multiprocessing.Pool` ends its workers with SIGTERM, which they must obey."""
  _restore_handlers()
  _after_fork()


os.register_at_fork(
  before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
)
