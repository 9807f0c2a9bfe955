"""The configs that are installed with the package. Listing them runs none, and needs no JAX."""

import ast
import importlib.resources
from pathlib import Path


def shipped_configs() -> dict[str, Path]:
  folder = Path(str(importlib.resources.files("rl4reason.configs")))
  return {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}


def summary(path: Path) -> str:
  return (ast.get_docstring(ast.parse(path.read_bytes())) or "").partition("\n")[0]
