"""Packs the checkout for another machine: python -m launch.pack ARCHIVE.

It takes the files that git tracks, and those uncommitted files that are code or data by their
suffix. Anything else could hold a key, so it stays here.
"""

import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

_CODE = (".py", ".toml")
_DATA = (".jsonl", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".png", ".jpg", ".jpeg", ".webp")
_SECRET_NAME = re.compile(r"(?i)secret|credential|password|(?:\b|_)(?:keys?|tokens?|auth)(?:\b|_)")
_SECRET_FIELD = re.compile(rb'(?i)"(?:\w*(?:private|api)_?key|\w*secret|\w*_token|password)"\s*:')
_BYTES_SEARCHED = 2**16


def chosen_files() -> tuple[list[Path], list[Path]]:
  """Returns the files to send, and the uncommitted ones that are held back."""
  tracked = [x for x in _listed("--cached") if x.exists() and not x.name.startswith(".env")]
  others = {path: _is_code_or_data(path) for path in _listed("--others", "--exclude-standard")}
  return tracked + [x for x in others if others[x]], [x for x in others if not others[x]]


def _listed(*options: str) -> list[Path]:
  names = subprocess.check_output(["git", "ls-files", "-z", *options]).split(b"\0")
  return [Path(os.fsdecode(name)) for name in names if name]


def _is_code_or_data(path: Path) -> bool:
  if any(part.startswith(".") for part in path.parts) or _SECRET_NAME.search(str(path)):
    return False
  if path.suffix == ".json":  # Service accounts' keys are JSON too.
    with path.open("rb") as file:
      return not _SECRET_FIELD.search(file.read(_BYTES_SEARCHED))
  return path.name.lower().removesuffix(".gz").endswith((*_CODE, *_DATA))


def main(archive: str) -> None:
  sent, held_back = chosen_files()
  with tarfile.open(archive, "w:gz") as file:
    for path in sent:
      file.add(path)
  if held_back:
    names = ", ".join(map(str, held_back[:10]))
    print(f"Not sent ({len(held_back)}): {names}. `git add` a file to send it.", file=sys.stderr)


if __name__ == "__main__":
  main(sys.argv[1])
