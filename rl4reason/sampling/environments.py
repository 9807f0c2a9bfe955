"""What answers a model's turns, and one rollout's use of it."""

import abc
import asyncio
import copy
import functools
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

from rl4reason.data.example import Example
from rl4reason.data.images import Message, as_message
from rl4reason.runtime import threads
from rl4reason.runtime.calls import Caller, to_the_end
from rl4reason.runtime.errors import TaskError, UserError
from rl4reason.runtime.user_code import UserCode

_log = logging.getLogger(__name__)


class Environment:
  """Subclass this to answer the model. Each rollout gets an object of its own.

  A message is text, an image, or a list of both. Any of the methods may be an `async def`.
  """

  __slots__ = ()

  def reset(self, example: Example) -> Any:
    """Begins a rollout. Returns the first message, or None for the example's own."""
    return None

  def step(self, turn: str) -> Any:
    """Returns the reply to what the model wrote, or None to end the rollout."""
    return None

  def close(self) -> Any:
    """Frees what the rollout holds. It is called however the rollout ends."""


class Session(Environment):
  """An environment that was written for another library, with tools and a reward of its own."""

  shown: Any = None  # What a reward finds in `response.environment`.
  tools: Mapping[str, Callable[..., Any]] = {}
  is_over = False  # Whether a tool's call has ended the rollout.

  def reward(self) -> Any:
    """Returns the reward of the rollout so far, or None."""


class Adapter(abc.ABC):
  """Makes a `Session` for each rollout."""

  @property
  @abc.abstractmethod
  def has_reward(self) -> bool:
    """Whether its sessions give a reward."""

  @abc.abstractmethod
  def schemas(self, example: Example) -> Sequence[dict[str, Any]]:
    """Returns the JSON schemas of the tools that the example's sessions have."""

  @abc.abstractmethod
  async def open(self, example: Example, episode: "Episode") -> None:
    """Sets `episode.environment` to a new session, as soon as there is anything to close."""


# An object to copy for each rollout, a class or function that makes one, or another library's.
AnyEnvironment = Environment | Adapter | Callable[[], Any]


class Episode:
  """One rollout's environment, if it has one. Use it with `async with`, on the library's loop.

  The environment's exceptions stop the run, and never count as the model's mistakes.
  """

  def __init__(self, given: AnyEnvironment | None, example: Example, seconds: float) -> None:
    self._given, self._example = given, example
    self.caller, self.seconds = Caller(seconds), seconds
    self.environment: Any = None
    self.opening: Message | None = None  # None keeps the example's own.

  @property
  def session(self) -> Session | None:
    """The environment, if it is another library's."""
    return self.environment if isinstance(self.environment, Session) else None

  async def __aenter__(self) -> Self:
    try:
      if isinstance(self._given, Adapter):
        await self._given.open(self._example, self)
      elif self._given is not None:
        await self._make(self._given)
      if self.environment is not None:
        opening = await self.call(self.environment.reset, self._example)
        with UserCode("environment", self._example):
          self.opening = self._example.message() if opening is None else as_message(opening)
    except BaseException as error:
      await self.__aexit__(type(error))
      raise
    return self

  async def __aexit__(self, failure: type[BaseException] | None, *_: object) -> None:
    try:
      if getattr(type(self.environment), "close", Environment.close) is not Environment.close:
        await to_the_end(self.call(self.environment.close))
    except TaskError as error:
      if not failure:
        raise
      _log.warning("While closing: %s", error)
    finally:
      self.caller.close()

  async def step(self, turn: str) -> Message | None:
    """Returns the reply to a turn, or None if the rollout is over."""
    if self.environment is None or (reply := await self.call(self.environment.step, turn)) is None:
      return None
    with UserCode("environment", self._example):
      return as_message(reply) or ("",)

  async def call(self, function: Callable[..., Any], *args: Any, is_async: bool = False) -> Any:
    """Calls the user's code under the time limit, and turns its exception into a `TaskError`."""
    with UserCode("environment", self._example) as watch:
      bound = functools.partial(function, *args)
      return await self.caller.call(bound, is_async=is_async, watch=watch)

  async def _make(self, given: Any) -> None:
    kind = type(given) if isinstance(given, Environment) else given
    make = functools.partial(copy.deepcopy, given) if isinstance(given, Environment) else given

    def keep() -> Any:  # The object is closed even if the rollout is cancelled meanwhile.
      self.environment = make()
      return self.environment

    # A client such as aiohttp's must be made on the loop that will use it.
    is_async = any(threads.is_async(getattr(kind, x, None)) for x in ("reset", "step"))
    self.environment = await self.call(keep, is_async=is_async)
    if not isinstance(made := self.environment, Environment):
      self.environment = None
      raise TaskError(
        f"`environment` made {made!r:.60}, which is no rl4reason.Environment. "
        "Wrap one that was written for TRL in rl4reason.trl_environment."
      )


async def openings(
  given: AnyEnvironment, examples: Sequence[Example], most: int, seconds: float
) -> list[Any]:
  """Returns the first message of each example, with `most` environments open at once."""
  found, places = list[Any]([None] * len(examples)), iter(range(len(examples)))

  async def work() -> None:
    for place in places:
      async with Episode(given, examples[place], seconds) as episode:
        found[place] = episode.opening

  try:
    async with asyncio.TaskGroup() as tasks:
      for _ in range(min(most, len(examples))):
        tasks.create_task(work())
  except ExceptionGroup as errors:
    raise errors.exceptions[0] from errors.exceptions[0].__cause__
  return found


def check_tools_are_apart(tools: Sequence[Callable[..., Any]], environment: object) -> None:
  """Refuses a tool that works on an environment. All rollouts would share its one state."""
  for tool in tools:
    held = _held_by(tool, depth=3)
    if any(isinstance(x, Environment) and (x is environment or x is _owner(tool)) for x in held):
      raise UserError(
        f"The tool {tool.__name__} works on an environment. Each rollout plays a copy of that, "
        "while the tool would change the one original for all. Offer an object's methods as "
        "tools with rl4reason.trl_environment, or give a tool that does not use it."
      )


def _owner(function: Any) -> Any:
  return getattr(function, "__self__", None)


def _held_by(value: Any, depth: int) -> Iterator[Any]:
  """Yields `value` and what it is bound to, wraps, closes over or reads as a global."""
  yield value
  if not depth or not callable(value) or inspect.isclass(value):
    return
  inner = [_owner(value), *(getattr(value, x, None) for x in ("__wrapped__", "func"))]
  inner += getattr(value, "args", ()) if hasattr(value, "func") else ()
  if inspect.isfunction(value):
    used = inspect.getclosurevars(value)
    inner += [*used.nonlocals.values(), *used.globals.values(), *(value.__defaults__ or ())]
  yield from (x for item in inner for x in _held_by(item, depth - 1))
