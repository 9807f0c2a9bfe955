"""Finds and runs config files: Python files that define `get_config()`."""

import os
import sys
import traceback
from pathlib import Path
from typing import Any, TypeVar, overload

from rl4reason.experiments.config_modules import run_file
from rl4reason.experiments.kinds import AnyConfig
from rl4reason.experiments.shipped import shipped_configs
from rl4reason.matwm.config import MatwmConfig
from rl4reason.runtime.errors import UserError, suggest
from rl4reason.training.config import Config

ConfigT = TypeVar("ConfigT", Config, MatwmConfig)
Name = str | os.PathLike[str]


@overload
def load_config(name_or_file: Name) -> Config: ...
@overload
def load_config(name_or_file: Name, kind: type[ConfigT]) -> ConfigT: ...
def load_config(name_or_file: Name, kind: type[Any] | None = None) -> AnyConfig:
  """Returns a new copy of a shipped config such as "grpo_tiny", or of the config in a file.

  Args:
    name_or_file: a shipped config's name, or a Python file that defines `get_config()`.
    kind: the class that the config must have. A type checker takes the result for a `Config`
      unless this is `MatwmConfig`.
  """
  name, shipped = os.fspath(name_or_file), shipped_configs()
  path = shipped.get(name, Path(name).expanduser())
  if path.suffix != ".py":
    raise UserError(f"'{name}' is no shipped config and no .py file. {suggest(name, shipped)}")
  if not path.is_file():
    raise UserError(f"The config file {path} does not exist.")
  try:
    config = _run(path.resolve())
  except UserError:
    raise
  except (Exception, SystemExit) as error:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path.resolve())]
    raise UserError(f"{path}{''.join(lines[-1:])}: {type(error).__name__}: {error}") from error
  if not isinstance(config, AnyConfig):
    raise UserError(
      f"{path} must define get_config(), returning an rl4reason.Config or MatwmConfig."
    )
  if kind and not isinstance(config, kind):
    raise UserError(f"{name} is a {type(config).__name__}, and a {kind.__name__} is needed here.")
  return config


def _run(path: Path) -> object:
  # The file may import its neighbours, as a script can.
  if str(path.parent) not in sys.path and path not in shipped_configs().values():
    sys.path.append(str(path.parent))
  module = run_file(path)
  return module.get_config() if hasattr(module, "get_config") else None
