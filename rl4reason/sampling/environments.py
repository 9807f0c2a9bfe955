"""What answers a model's turns."""

import copy
from typing import Any

from rl4reason.data.example import Example
from rl4reason.data.images import Message, as_message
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
