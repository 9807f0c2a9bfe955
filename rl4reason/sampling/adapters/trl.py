"""Runs the environments of TRL's `environment_factory`, unchanged."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rl4reason.data.example import Example
from rl4reason.runtime import threads
from rl4reason.runtime.errors import UserError, suggest
from rl4reason.runtime.user_code import UserCode
from rl4reason.sampling.environments import Adapter, Episode, Session
from rl4reason.sampling.tools import schema_of

Factory = Callable[[], Any]


def trl_environment(factory: Factory | Mapping[str, Factory]) -> "TrlEnvironment":
  """Adapts TRL's `environment_factory`, for `config.environment`.

  Each rollout gets a new object, whose public methods are the model's tools. Its `reset` is given
  the row's columns, and what it returns is appended to the question. `get_reward` is optional.

  Args:
    factory: a class, or a function that makes such an object. With a dict of those, each row's
      `environment` column chooses one.
  """
  makers = list(factory.values()) if isinstance(factory, Mapping) else [factory]
  if not makers or not all(map(callable, makers)):
    raise UserError(f"trl_environment takes a class or a function, not {factory!r:.60}.")
  return TrlEnvironment(factory)


@dataclasses.dataclass(frozen=True)
class TrlEnvironment(Adapter):
  """What `trl_environment` returns."""

  function: Factory | Mapping[str, Factory]

  @property
  def has_reward(self) -> bool:
    makers = self.function.values() if isinstance(self.function, Mapping) else [self.function]
    return any(hasattr(_class_made_by(maker), "get_reward") for maker in makers)

  def schemas(self, example: Example) -> Sequence[dict[str, Any]]:
    return _schemas(_class_made_by(self._factory(example)))

  async def open(self, example: Example, episode: Episode) -> None:
    factory = self._factory(example)
    dropped = "environment" if isinstance(self.function, Mapping) else None

    def make() -> None:
      episode.environment = _TrlSession(factory(), dropped)

    await episode.call(make, is_async=threads.is_async(_class_made_by(factory).reset))

  def _factory(self, example: Example) -> Factory:
    if not isinstance(self.function, Mapping):
      return self.function
    if (name := str(example.row().get("environment"))) not in self.function:
      known = suggest(name, self.function)
      raise UserError(f"{example} has {name!r:.40} in its `environment` column. {known}")
    return self.function[name]


class _TrlSession(Session):
  def __init__(self, own: Any, dropped: str | None) -> None:
    self.shown, self._dropped = own, dropped
    self.tools = {name: getattr(own, name) for name in _tool_names(own.__class__)}

  def reset(self, example: Example) -> Any:
    row = {"prompt": example.chat(), **example.row()}
    added = self.shown.reset(**{name: x for name, x in row.items() if name != self._dropped})

    async def awaited() -> Any:
      return _appended(example, await added)

    return awaited() if inspect.isawaitable(added) else _appended(example, added)

  def reward(self) -> Any:
    return self.shown.get_reward() if hasattr(self.shown, "get_reward") else None

  def close(self) -> Any:
    return _close(self.shown)


def _close(own: Any) -> Any:
  """TRL has no hook for this, and would offer a public `close` to the model."""
  return own._close() if hasattr(own, "_close") else None


def _appended(example: Example, added: Any) -> list[Any]:
  """Returns the question with what `reset` returned: None, text, or a list of content blocks."""
  blocks = [{"text": added}] if isinstance(added, str) else added or []
  return [*example.message(), *(x["text"] if "text" in x else x["image"] for x in blocks)]


@functools.lru_cache(64)
def _class_made_by(factory: Factory) -> Any:
  kind = getattr(factory, "func", factory)
  if not inspect.isclass(kind):
    with UserCode("environment"):
      threads.start(_close(probe := factory())).result()
    kind = type(probe)
  if not callable(getattr(kind, "reset", None)):
    raise UserError(f"The TRL environment {kind.__name__} has no `reset` method.")
  return kind


@functools.lru_cache(64)
def _tool_names(kind: Any) -> list[str]:
  names = (name for name, _ in inspect.getmembers(kind, inspect.isfunction))
  return [x for x in names if x not in ("reset", "get_reward") and not x.startswith("_")]


@functools.lru_cache(64)
def _schemas(kind: type) -> list[dict[str, Any]]:
  # Binding a method drops its `self`, and needs no real object.
  members = (inspect.getattr_static(kind, name) for name in _tool_names(kind))
  return [schema_of(member.__get__(object(), kind)) for member in members]
