"""Rollouts that talk to something else, and the messages between them and the sampler.

Each is played by a coroutine on the library's event loop, on the primary host. The sampler's thread
reads their messages between chunks, and shares them with the other hosts.
"""

import asyncio
import atexit
import dataclasses
import itertools
import queue
import time
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Hashable, Mapping
from typing import Any, NamedTuple

from rl4reason.models.model import Model
from rl4reason.rollouts.config import SamplingConfig
from rl4reason.rollouts.groups import Rollout
from rl4reason.runtime import hosts, threads
from rl4reason.sampling.decoding.requests import Request
from rl4reason.sampling.decoding.rows import Call, Drawn

# Replies that come this close together join one chunk, as long as the devices do not idle longer.
_GAP_SECONDS, _GATHER_SECONDS = 0.003, 0.05
_PATIENCE_SECONDS = 0.5  # Other hosts wait for the primary one, and must not time out.
_CLOSING_SECONDS = 30.0
ON_PRIMARY_HOST = "(on the primary host)"  # Stands for a rollout's environment on the others.


class Asked(NamedTuple):
  """A call to sample. Its cache is kept for its `seat`'s next call, if it has a seat."""

  number: int
  call: Call
  group: Hashable
  seat: int | None
  streams: bool


class Withdrawn(NamedTuple):
  """Nobody waits for a call any longer."""

  number: int


class Ended(NamedTuple):
  """A seat's rollout is over, and its environment is closed."""

  seat: int
  rollout: Rollout

  def __reduce__(self) -> tuple[Any, ...]:
    shown = None if self.rollout.environment is None else ON_PRIMARY_HOST
    return Ended, (self.seat, dataclasses.replace(self.rollout, environment=shown))


class Mailbox:
  """Connects coroutines to one sampler."""

  def __init__(self) -> None:
    self._messages = queue.SimpleQueue[Asked | Withdrawn | Ended | BaseException]()
    self._listeners: dict[int, Callable[[Drawn], None]] = {}
    self._tasks: set[asyncio.Task[None]] = set()
    self._numbers = itertools.count()
    _mailboxes.add(self)

  async def stream(
    self, call: Call, group: Hashable, seat: int | None = None, *, streams: bool = False
  ) -> AsyncGenerator[Drawn]:
    """Yields the finished turn and, if `streams`, the turn so far. Closing it frees the row."""
    number, latest, is_new = next(self._numbers), list[Drawn](), asyncio.Event()

    def listen(drawn: Drawn) -> None:
      latest[:] = [drawn]
      is_new.set()

    self._listeners[number] = listen
    self._messages.put(Asked(number, call, group, seat, streams))
    try:
      while is_new.is_set() or not (latest and latest[0].turn.finish):
        await is_new.wait()
        is_new.clear()
        yield latest[0]
    finally:
      del self._listeners[number]
      if not (latest and latest[0].turn.finish):
        self._messages.put(Withdrawn(number))

  def wake(self) -> None:
    """Ends the sampler's wait for a message."""
    self._messages.put(Withdrawn(-1))

  def deliver(self, turns: Mapping[int, Drawn]) -> None:
    """Hands turns to the coroutines that asked for them, by their calls' numbers."""

    def hand_out() -> None:
      for number in turns.keys() & self._listeners.keys():
        self._listeners[number](turns[number])

    if turns and not hosts.index():
      threads.loop_of("library").call_soon_threadsafe(hand_out)

  def play(self, seat: "Seat") -> None:
    """Starts a rollout's coroutine. Its end, or its exception, comes as a message."""

    async def run() -> None:
      try:
        self._messages.put(Ended(seat.number, await seat.request.group.partner(seat)))
      except Exception as error:
        self._messages.put(error)

    def start() -> None:
      self._tasks.add(task := asyncio.create_task(run()))
      task.add_done_callback(self._tasks.discard)

    if not hosts.index():
      threads.loop_of("library").call_soon_threadsafe(start)

  def read(self, *, waits: bool, expected: int) -> list[Asked | Withdrawn | Ended]:
    """Returns the messages that have come, on every host, or raises a rollout's exception.

    Args:
      waits: whether to wait a while for the first, since the devices have nothing else to do.
      expected: how many more to wait for very briefly, since they may be about to come.
    """
    own: list[Any] = []

    def read_own() -> list[Any]:
      seconds, started = _PATIENCE_SECONDS if waits else _GAP_SECONDS * bool(expected), 0.0
      while True:
        try:
          own.append(self._messages.get(timeout=seconds))
        except queue.Empty:
          return own
        if isinstance(own[-1], BaseException):
          raise own[-1]
        started = started or time.monotonic()
        is_worth_it = len(own) < expected and time.monotonic() - started < _GATHER_SECONDS
        seconds = _GAP_SECONDS * is_worth_it

    told = hosts.on_primary(read_own)
    return told if hosts.index() else own

  def cancel_plays(self) -> None:
    """Ends the rollouts that are under way, and waits until their environments are closed."""

    async def cancel() -> None:
      if tasks := list(self._tasks):
        for task in tasks:
          task.cancel()
        await asyncio.wait(tasks, timeout=_CLOSING_SECONDS)

    threads.wait_for(cancel())


_mailboxes = weakref.WeakSet[Mailbox]()


@atexit.register
def _close_at_exit() -> None:
  for mailbox in list(_mailboxes):
    if mailbox._tasks:
      mailbox.cancel_plays()


@dataclasses.dataclass(frozen=True)
class Seat:
  """What the coroutine of row `index` of a request is given."""

  number: int
  request: Request
  index: int
  model: Model  # It has no variables.
  config: SamplingConfig
  mailbox: Mailbox

  def stream(self, call: Call, *, streams: bool = False) -> AsyncGenerator[Drawn]:
    """Samples a call, from the cache of this rollout's last one as far as their tokens agree."""
    group = self.request.number, self.request.member
    return self.mailbox.stream(call, group, self.number, streams=streams)

  async def sample(self, call: Call) -> Rollout:
    """Returns the finished turn of a call."""
    (drawn,) = [drawn async for drawn in self.stream(call)]
    return drawn.turn


# A group's `partner`. It plays one row, and returns it with its prompt's tokens in front.
Partner = Callable[[Seat], Awaitable[Rollout]]
