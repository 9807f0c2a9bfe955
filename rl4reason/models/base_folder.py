"""A workdir's base_model/: the configs, tokenizer and any weights that checkpoints leave out."""

import dataclasses
from pathlib import Path

from jax.sharding import Mesh

from rl4reason.models.model import Model, read_folder, write_folder
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import read_stored, remove, replacing, write_json
from rl4reason.workdirs.checksums import Listing, find_damage, list_files

_CHECKSUMS = "checksums.json"


def write_base(model: Model, folder: Path, *, weights: bool) -> None:
  """Writes the folder atomically, with the checksums of its files and the base's own dtype."""
  remove(folder)
  with replacing(folder) as scratch:
    write_folder(model, scratch, weights=weights)
    origin = {"dtype": model.base_dtype, "is_export": model.base_is_export}
    write_json(scratch / _CHECKSUMS, list_files(scratch)._asdict() | origin)


def read_base(folder: Path, mesh: Mesh, *, weights: bool) -> Model:
  """Reads the folder, after checking it against its checksums if it has any."""
  stored = read_stored(folder / _CHECKSUMS) if (folder / _CHECKSUMS).exists() else {}
  if stored and (damage := find_damage(folder, Listing(stored["sizes"], stored["checksums"]))):
    raise UserError(f"{folder} is damaged: {damage}. Restore it from a copy.")
  model = read_folder(folder, mesh, weights=weights)
  return dataclasses.replace(
    model, base_dtype=stored.get("dtype"), base_is_export=bool(stored.get("is_export"))
  )
