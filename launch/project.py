"""Chooses the files of the current folder that a job is sent with.

They are those that git tracks, and the others that are code or data by their suffix. Anything else
could hold a key, so it stays here.
"""

import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

_CODE = (".py", ".toml", "requirements.txt")
_DATA = (".jsonl", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".png", ".jpg", ".jpeg", ".webp")
_SECRET_NAME = re.compile(r"(?i)secret|credential|password|(?:\b|_)(?:keys?|tokens?|auth)(?:\b|_)")
_SECRET_FIELD = re.compile(rb'(?i)"(?:\w*(?:private|api)_?key|\w*secret|\w*_token|password)"\s*:')
_BYTES_SEARCHED = 2**16
# A folder with one of these is an environment, a workdir or an earlier job.
_NOT_PROJECT = ("pyvenv.cfg", "conda-meta", "checkpoints", ".job")


def project_files() -> tuple[list[Path], list[Path]]:
  """Returns the files to send, and the uncommitted ones that are held back.

  Outside a git repository nothing says which data belongs to the project, so only code is chosen.
  """
  if subprocess.run(["sh", "-c", "git rev-parse --git-dir"], capture_output=True).returncode:
    return [path for path in _walk() if path.name.endswith(_CODE) and is_safe(path)], []
  tracked = [x for x in _listed("--cached") if x.exists() and not x.name.startswith(".env")]
  others = {
    path: path.name.lower().removesuffix(".gz").endswith((*_CODE, *_DATA)) and is_safe(path)
    for path in _listed("--others", "--exclude-standard")
    if not any(map(_is_foreign, path.parents[:-1]))
  }
  return tracked + [x for x in others if others[x]], [x for x in others if not others[x]]


def is_safe(path: Path) -> bool:
  """Returns whether nothing in a relative path, or in a JSON file's content, suggests a secret."""
  if any(part.startswith(".") for part in path.parts) or _SECRET_NAME.search(str(path)):
    return False
  if path.suffix != ".json":
    return True
  with path.open("rb") as file:  # Service accounts' keys are JSON too.
    return not _SECRET_FIELD.search(file.read(_BYTES_SEARCHED))


def _listed(*options: str) -> list[Path]:
  names = subprocess.check_output(["git", "ls-files", "-z", *options]).split(b"\0")
  return [Path(os.fsdecode(name)) for name in names if name]


def _is_foreign(folder: Path) -> bool:
  return any((folder / name).exists() for name in _NOT_PROJECT)


def _walk() -> Iterator[Path]:
  for folder, children, names in os.walk("."):
    children[:] = [x for x in children if x[0] != "." and not _is_foreign(Path(folder, x))]
    yield from (Path(folder, name) for name in names)
