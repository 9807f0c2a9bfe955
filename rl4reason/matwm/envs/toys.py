"""The environments that need no package, by name."""

from collections.abc import Callable

from rl4reason.matwm.config import EnvConfig
from rl4reason.matwm.envs.following import Following
from rl4reason.matwm.envs.interface import Env
from rl4reason.matwm.envs.meeting import Meeting
from rl4reason.runtime.errors import UserError, suggest

_TOYS: dict[str, Callable[..., Env]] = {"meeting": Meeting, "following": Following}


def make_toy(name: str, config: EnvConfig) -> Env:
  """Returns the environment toy:`name`."""
  if name not in _TOYS:
    raise UserError(f"There is no toy:{name}. {suggest(name, _TOYS)}")
  return _TOYS[name](**config.options)
