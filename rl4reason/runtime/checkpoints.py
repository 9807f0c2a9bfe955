"""Checkpoints, one folder a step. The latest and the best are kept."""

from pathlib import Path
from typing import Any, Literal

import jax

from rl4reason.runtime import hosts
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import make_folder, read_json, remove, write_json
from rl4reason.runtime.mesh import Tree

Which = Literal["latest", "best"]


class Checkpoints:
  """Each holds named trees of arrays, saved by Orbax, and the host's state as JSON.

  host.json is written last and deleted first, so a folder counts only while it has one. The latest
  says which is the best, in its `best_step`, so the two cannot disagree after a crash.
  """

  def __init__(self, folder: Path) -> None:
    self._folder = folder

  def latest(self) -> int | None:
    return max((int(p.name) for p in self._steps() if (p / "host.json").exists()), default=None)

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
    """Saves, and only then deletes the others. A step saved before gets only its new host state.

    Every host calls this, and writes its own shards.
    """
    from orbax.checkpoint import v1 as ocp  # Takes seconds to import.

    path = self._folder / str(step)

    def begin() -> bool:
      if (path / "host.json").exists():
        return False
      remove(path)
      make_folder(path)
      return True

    def commit() -> None:
      write_json(path / "host.json", host)
      for other in self._steps():
        if int(other.name) not in (step, host["best_step"]):
          remove(other / "host.json")
          remove(other)

    if hosts.on_writer(begin):
      context = ocp.Context()
      context.array.saving.use_compression = False  # Weights barely compress, and it is slow.
      with context:
        ocp.save_checkpointables(path / "arrays", arrays)
    hosts.on_writer(commit)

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

  def _steps(self) -> list[Path]:
    return [path for path in self._folder.glob("*") if path.name.isdecimal()]
