"""Turns a signal that would end the process into a stop at a point where the run can be saved."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from rl4reason.runtime import hosts

_ALWAYS = (signal.SIGTERM, signal.SIGINT)
# These are caught only if the program has no handler of its own for them. Job schedulers send
# SIGUSR1, SIGUSR2 or SIGXCPU before a time limit.
_UNLESS_HANDLED = (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)

_previous_handlers: dict[int, Any] = {}  # To restore when a run stops listening.
_forking = threading.local()


class Stopped(KeyboardInterrupt):
  """A signal ended the run. No `except Exception` in a user's reward can swallow this."""

  def __init__(self, signal_number: int) -> None:
    super().__init__(f"Stopped by {signal.Signals(signal_number).name}.")
    self.exit_status = 128 + signal_number


class StopRequest:
  """Defers a stop signal while the run's state is changing. A second Ctrl-C is never deferred."""

  def __init__(self) -> None:
    self._signal: int | None = None
    self._at_once = False

  @contextlib.contextmanager
  def listening(self) -> Iterator[None]:
    """Installs the signal handlers until the block ends. Under nohup, SIGHUP stays ignored."""
    if threading.current_thread() is not threading.main_thread() or _previous_handlers:
      yield
      return
    unhandled = [x for x in _UNLESS_HANDLED if signal.getsignal(x) == signal.SIG_DFL]
    _previous_handlers.update({x: signal.signal(x, self._receive) for x in (*_ALWAYS, *unhandled)})
    try:
      yield
    finally:
      _restore_handlers()

  @contextlib.contextmanager
  def interruptible(self) -> Iterator[None]:
    """Marks work that changes no saved state, so that a signal raises `Stopped` in it at once.

    Several hosts must all stop at the same point. They therefore stop only on entering the block,
    if any of them has received a signal.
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


@contextlib.contextmanager
def stopping_on_sigterm() -> Iterator[None]:
  """Lets SIGTERM raise `Stopped`, as Ctrl-C raises, so that open environments are closed."""
  with contextlib.ExitStack() as stack:
    if threading.current_thread() is threading.main_thread():
      stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, _raise_stopped))
    yield


def _raise_stopped(number: int, frame: FrameType | None) -> None:
  raise Stopped(number)


def _restore_handlers() -> None:
  while _previous_handlers:
    number, handler = _previous_handlers.popitem()
    signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _before_fork() -> None:
  # A signal that reached the child before its handlers were restored would be lost.
  _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, *_previous_handlers])


def _after_fork() -> None:
  signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
  """Restores the handlers, since a reward's `multiprocessing.Pool` ends workers with SIGTERM."""
  _restore_handlers()
  if signal.getsignal(signal.SIGTERM) is _raise_stopped:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
  _after_fork()


os.register_at_fork(
  before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
)
