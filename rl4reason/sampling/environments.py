"""What answers a model's turns."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rl4reason.data.example import Example
from rl4reason.data.images import Message, as_message
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.user_code import UserCode


class Environment:
  """Subclass this to answer the model. Each rollout gets a deep copy of its own.

  A message is text, an image, or a list of both. Replies must follow from the example and the turns
  alone, since a hint's turns are played again, and every host plays every rollout.
  """

  __slots__ = ()

  def reset(self, example: Example) -> Any:
    """Begins a rollout. Returns the first message, or None for the example's own."""
    return None

  def step(self, turn: str) -> Any:
    """Returns the reply to what the model wrote, or None to end the rollout."""
    return None


class Episode:
  """Runs one rollout's environment, whose exceptions stop the run and never count as mistakes."""

  def __init__(self, environment: Environment, example: Example) -> None:
    self._example = example
    with UserCode("environment", example):
      self.environment = copy.deepcopy(environment)
      opening = self.environment.reset(example)
      self.opening = example.message() if opening is None else as_message(opening)

  def step(self, turn: str) -> Message | None:
    with UserCode("environment", self._example):
      reply = self.environment.step(turn)
      return None if reply is None else as_message(reply) or ("",)


def check_tools_are_apart(
  tools: Sequence[Callable[..., Any]], environment: Environment | None
) -> None:
  """Refuses a tool that works on an environment. All rollouts would share its one state."""
  for tool in tools:
    held = _held_by(tool, depth=3)
    if any(isinstance(x, Environment) and (x is environment or x is _owner(tool)) for x in held):
      raise UserError(
        f"The tool {tool.__name__} works on an environment. Each rollout plays a copy of that, "
        "while the tool would change the one original for all. Answer such calls in the "
        "environment's own `step`, or give a tool that does not use it."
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
