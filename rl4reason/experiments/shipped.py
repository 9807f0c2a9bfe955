"""The configs that are installed with the package. Listing them runs none, and needs no JAX."""

import ast
from pathlib import Path


def shipped_configs() -> dict[str, Path]:
  """Returns each config's file by name. In a source tree they lie beside the package."""
  package = Path(__file__).parents[1]
  folder = package / "configs" if (package / "configs").is_dir() else package.with_name("configs")
  return {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}


def summary(path: Path) -> str:
  return (ast.get_docstring(ast.parse(path.read_bytes())) or "").partition("\n")[0]
