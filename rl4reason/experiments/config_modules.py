"""Runs config files as modules that another process can import by name.

`multiprocessing` sends a function to a spawned worker as its module's name. So each config file's
module is a child of this one, with the file's path in its name, and importing this module installs
the finder that reads such names.
"""

import importlib.abc
import importlib.machinery
import importlib.util
import itertools
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

__path__: list[str] = []  # Lets the import system look for children.
_loads = itertools.count()


def run_file(path: Path) -> ModuleType:
  """Runs the file as a new module. Functions of earlier loads keep modules of their own."""
  return importlib.import_module(f"{__name__}.m{os.fsencode(path).hex()}_{next(_loads)}")


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
  def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
    parent, _dot, child = name.rpartition(".")
    if parent != __name__:
      return None
    path = os.fsdecode(bytes.fromhex(child[1:].partition("_")[0]))
    return importlib.util.spec_from_file_location(name, path, loader=self)

  def exec_module(self, module: ModuleType) -> None:
    # Compiled afresh: cached bytecode can miss an edit made within the same second.
    path = Path(str(module.__file__))
    exec(compile(path.read_bytes(), path, "exec"), vars(module))


sys.meta_path.insert(0, _Importer())
