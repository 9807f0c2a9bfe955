"""Teach language models to reason with reinforcement learning, in JAX.

The names in __init__.pyi are the public API; every submodule is private. They are imported on first
use, so that the command line can answer without loading JAX.
"""

import ast
import importlib
from pathlib import Path
from typing import Any

from rl4reason.runtime.process import configure_process as _configure_process

__version__ = "0.1.0"

_MODULES = {
  alias.name: f"{__name__}.{statement.module}"
  for statement in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
  if isinstance(statement, ast.ImportFrom)
  for alias in statement.names
}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
  if name not in _MODULES:
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
  _configure_process()
  return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
  return __all__
