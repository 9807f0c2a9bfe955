"""Checkpoints, one folder a step. The best and the last two are kept."""

import logging
from pathlib import Path
from typing import Any, Literal

import jax

from rl4reason.runtime import hosts
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import make_folder, read_json, remove, sizes_under, write_json, writing
from rl4reason.runtime.mesh import Tree

Which = Literal["latest", "best"]

_log = logging.getLogger(__name__)


class Checkpoints:
  """Each holds named trees of arrays, saved by Orbax, and the host's state as JSON.

  host.json is written last and deleted first, so a folder counts only while it has one. It lists
  the other files' sizes. The latest says which is the best, in its `best_step`, so the two cannot
  disagree after a crash.
  """

  def __init__(self, folder: Path) -> None:
    self._folder = folder

  def resumable(self) -> int | None:
    """The step of the newest checkpoint that is whole, or None if none was ever finished."""
    steps = self._finished()
    for step in steps:
      if not (damage := self._damage(step)):
        return step
      if step == steps[-1]:
        raise UserError(
          f"{damage} No older one is whole. Restore it, or delete {self._folder} to start again."
        )
      _log.warning("%s Going back to the one before.", damage)
    return None

  def find(self, which: Which) -> int:
    """The step of the latest or the best checkpoint. Another never stands in for it."""
    if not (steps := self._finished()):
      raise UserError(f"{self._folder.parent} has no checkpoint yet.")
    if damage := self._damage(steps[0]):
      raise UserError(f"{damage} The run's own command takes those steps again.")
    if which == "latest":
      return steps[0]
    if (best := self.load_host(steps[0])["best_step"]) is None:
      raise UserError(f"{self._folder.parent} has no best checkpoint: none has been evaluated.")
    return best

  def save(self, step: int, arrays: dict[str, Tree], host: dict[str, Any]) -> None:
    """Saves, and only then deletes the others. A step saved before gets only its new host state.

    Every host calls this, and writes its own shards.
    """
    path = self._folder / str(step)

    def begin() -> bool:
      if (path / "host.json").exists() and not self._damage(step):
        return False
      self._delete(path)
      make_folder(path)
      return True

    def commit() -> None:
      write_json(path / "host.json", host | {"files": sizes_under(path / "arrays")})
      kept = {step, host["best_step"]}
      if before := [x for x in self._finished() if x < step and not self._damage(x)]:
        kept |= {before[0], self.load_host(before[0])["best_step"]}
      for other in self._steps():
        if int(other.name) not in kept:
          self._delete(other)

    if hosts.on_writer(begin):
      _save_arrays(path, arrays)
    hosts.on_writer(commit)

  def load_host(self, step: int) -> dict[str, Any]:
    stored = read_json(self._folder / str(step) / "host.json")
    return {name: value for name, value in stored.items() if name != "files"}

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
      raise UserError(
        f"Cannot read the checkpoint {path}: {str(error)[:300]}. Without that folder, the run "
        "resumes from the one before."
      ) from error

  def _damage(self, step: int) -> str | None:
    path = self._folder / str(step)
    try:
      listed = read_json(path / "host.json").get("files", {})
    except UserError:
      return f"The checkpoint {path} is damaged: its host.json is cut short or garbled."
    found = sizes_under(path / "arrays")
    for name, size in listed.items():
      if found.get(name) != size:
        state = f"has {found[name]:,} of its {size:,} bytes" if name in found else "is missing"
        return f"The checkpoint {path} is damaged: arrays/{name} {state}."
    return None

  def _finished(self) -> list[int]:
    """Newest first."""
    return sorted((int(x.name) for x in self._steps() if (x / "host.json").exists()), reverse=True)

  def _steps(self) -> list[Path]:
    return [path for path in self._folder.glob("*") if path.name.isdecimal()]

  def _delete(self, path: Path) -> None:
    remove(path / "host.json")
    remove(path)


def _save_arrays(path: Path, arrays: dict[str, Tree]) -> None:
  from orbax.checkpoint import v1 as ocp  # Takes seconds to import.

  context = ocp.Context()
  context.array.saving.use_compression = False  # Weights barely compress, and it is slow.
  with writing(path), context:
    ocp.save_checkpointables(path / "arrays", arrays)
