"""Checkpoints, one folder a step. The latest and the best are kept."""

import shutil
from pathlib import Path
from typing import Any, Literal

import jax

from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import read_json, replacing, write_json
from rl4reason.runtime.mesh import Tree

Which = Literal["latest", "best"]


class Checkpoints:
  """Each holds named trees of arrays, saved by Orbax, and the host's state as JSON.

  A folder gets its name only once it is whole. The latest one says which is the best, in its
  host state's `best_step`, so the two cannot disagree after a crash.
  """

  def __init__(self, folder: Path) -> None:
    self._folder = folder

  def latest(self) -> int | None:
    names = (path.name for path in self._folder.glob("*"))
    return max((int(name) for name in names if name.isdecimal()), default=None)

  def find(self, which: Which) -> int:
    """The step of the latest or the best checkpoint."""
    if (latest := self.latest()) is None:
      raise UserError(f"{self._folder.parent} has no checkpoint yet.")
    if which == "latest":
      return latest
    if (best := self.load_host(latest)["best_step"]) is None:
      raise UserError(f"{self._folder.parent} has no best checkpoint: none has been evaluated.")
    return best

  def save(self, step: int, arrays: dict[str, Tree], host: dict[str, Any]) -> None:
    """Saves, and only then deletes the others. A step saved before gets only its new host state."""
    from orbax.checkpoint import v1 as ocp  # Takes seconds to import.

    path = self._folder / str(step)
    if path.exists():
      write_json(path / "host.json", host)
    else:
      with replacing(path) as scratch:
        scratch.mkdir(parents=True)
        write_json(scratch / "host.json", host)
        context = ocp.Context()
        context.array.saving.use_compression = False  # Weights barely compress, and it is slow.
        with context:
          ocp.save_checkpointables(scratch / "arrays", arrays)
    keep = {str(step), str(host["best_step"])}
    for other in (*self._folder.glob("[0-9]*"), *self._folder.glob(".*.partial")):
      if other.name not in keep and other.name.removesuffix(".partial").lstrip(".").isdecimal():
        shutil.rmtree(other)

  def load_host(self, step: int) -> dict[str, Any]:
    return read_json(self._folder / str(step) / "host.json")

  def load(self, step: int, like: dict[str, Tree]) -> dict[str, Tree]:
    """The named trees, with the shapes and shardings of `like`, whichever mesh saved them."""
    from orbax.checkpoint import v1 as ocp

    path = self._folder / str(step)
    wanted = jax.tree.map(
      lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), like
    )
    try:
      return ocp.load_checkpointables(path / "arrays", wanted)
    except Exception as error:  # Orbax and TensorStore have no common error for a damaged file.
      raise UserError(f"Cannot read the checkpoint {path}: {str(error)[:300]}") from error
