"""Saves and loads checkpoints, with one folder for each step.

The last two checkpoints, the best one, the last one of each stage, and any that the run names are
kept.
"""

import contextlib
import json
import logging
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import jax

from rl4reason.devices.mesh import Tree, shapes_of
from rl4reason.runtime import hosts
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import (
  copy,
  in_bucket,
  make_folder,
  read_stored,
  remove,
  write_json,
  writing,
)
from rl4reason.runtime.settings import digest
from rl4reason.workdirs.checksums import Listing, find_damage, list_files

# Selects a checkpoint: the latest, the best, a step, or the end of the stage with a given name.
Which = Literal["latest", "best"] | int | str

# Orbax reads its folder's whole path as a glob pattern, and TensorStore refuses a backslash.
_MISREAD_BY_ORBAX = re.compile(r"[][*?\\]")
# For each tree, between the devices and the disk: a sixteenth of all the arrays, within these.
_BYTES_IN_FLIGHT = 2**24, 2**29
_INTEGRITY_KEYS = ("files", "checksums", "checksum")

_log = logging.getLogger(__name__)
# Orbax warns at every save of what `_orbax_context` asks for on purpose.
logging.getLogger("absl").addFilter(lambda x: "No prioritized params found" not in str(x.msg))


class Checkpoints:
  """A run's checkpoints. Each holds named trees of arrays, saved by Orbax, and host state as JSON.

  host.json is written last and deleted first, so a folder is a checkpoint only while it has one.
  It lists the other files' sizes and checksums, and has a checksum of its own. The latest host.json
  names the checkpoints to keep, in `best_step`, `stage_ends` and `kept_steps`, so no separate index
  can fall out of date after a crash.
  """

  def __init__(self, folder: Path) -> None:
    if _MISREAD_BY_ORBAX.search(os.fspath(folder)) and (in_bucket(folder) or hosts.count() > 1):
      raise UserError(
        f"In a bucket or on several hosts, a workdir's path cannot hold [ ] * ? or \\: {folder}"
      )
    self.folder = folder
    self._known_intact: set[int] = set()  # Checking a checkpoint means reading all of it.

  def resumable(self) -> int | None:
    """Returns the step of the newest undamaged checkpoint, or None if there are no checkpoints."""
    steps = self._finished()
    for step in steps:
      if not (damage := self._damage(step)):
        return step
      if step == steps[-1]:
        raise UserError(f"{damage} No older one is whole. Restore it, or choose another workdir.")
      _log.warning("%s Going back to the one before.", damage)
    return None

  def find(self, which: Which) -> int:
    """Returns the step that `which` selects. If it is damaged, this raises and picks no other."""
    if not (steps := self._finished()):
      raise UserError(f"{self.folder.parent} has no checkpoint yet.")
    step = steps[0] if which == "latest" else self._step_named(which, steps)
    if damage := self._damage(step):
      raise UserError(
        damage + " The run's own command takes those steps again." * (step == steps[0])
      )
    return step

  def save(self, step: int, arrays: dict[str, Tree] | None, host: dict[str, Any]) -> None:
    """Saves a checkpoint, and only then deletes those that are no longer kept.

    Every host must call this, and each writes its own shards.

    Args:
      step: the step to save. If it is already saved, only its `host` state is replaced.
      arrays: named trees of arrays. It may be None for a step that is already saved.
      host: JSON state, which must have `best_step` and may have `stage_ends` and `kept_steps`.
    """
    path = self.folder / str(step)

    def begin() -> bool:
      if self.has(step):
        return False
      self._delete(path)
      make_folder(path)
      return True

    def commit() -> None:
      self._write_host(step, host, {} if is_new else self._read_host(step))
      self._known_intact.add(step)
      kept = {step, host["best_step"], *host.get("stage_ends", {}).values()}
      kept |= set(host.get("kept_steps", ()))
      earlier = (x for x in self._finished() if x < step and self._is_intact(x))
      if (before := next(earlier, None)) is not None:
        kept |= {before, self.load_host(before)["best_step"]}
      for other in self._steps():
        if int(other.name) not in kept:
          self._delete(other)

    if is_new := hosts.on_primary(begin):
      if arrays is None:
        raise UserError(f"The checkpoint {path} was deleted while its run was using it.")
      _save_arrays(path, arrays)
    hosts.on_primary(commit)

  def copy_from(self, other: "Checkpoints", step: int, host: dict[str, Any]) -> None:
    """Copies a checkpoint of another run, with `host` as its state. Only one host calls this."""
    path, listed = self.folder / str(step), other._read_host(step)
    self._delete(path)
    make_folder(path)
    copy(other.folder / str(step) / "arrays", path / "arrays")
    self._write_host(step, host, listed)
    if damage := self._damage(step):  # The other run may have deleted it meanwhile.
      self._delete(path)
      raise UserError(f"Could not copy a checkpoint of {other.folder.parent}. {damage}")

  def has(self, step: int) -> bool:
    """Returns whether `step` has an undamaged checkpoint."""
    return (self.folder / str(step) / "host.json").exists() and self._is_intact(step)

  def tree_names(self, step: int) -> set[str]:
    """Returns the names of the trees that a checkpoint holds, such as "weights"."""
    files = self._read_host(step).get("files") or list_files(self.folder / str(step) / "arrays")[0]
    return {name.partition("/")[0] for name in files if "/" in name}

  def load_host(self, step: int) -> dict[str, Any]:
    """Returns the `host` state that was saved with a step."""
    stored = self._read_host(step)
    for name in _INTEGRITY_KEYS:
      stored.pop(name, None)
    return stored

  def load(self, step: int, like: dict[str, Tree]) -> dict[str, Tree]:
    """Loads the trees named in `like`, with its shapes and shardings, whichever mesh saved them."""
    from orbax.checkpoint import v1 as ocp

    path = self.folder / str(step)
    wanted = shapes_of(like)
    try:
      with _orbax_context(wanted), _orbax_safe_path(path) as plain:
        return ocp.load_checkpointables(plain / "arrays", wanted)
    except Exception as error:  # Orbax and TensorStore have no common error for a damaged file.
      raise UserError(
        f"Cannot read the checkpoint {path}: {str(error)[:300]}. Without that folder, the run "
        "resumes from the one before."
      ) from error

  def weights_digest(self, step: int) -> str:
    """Returns a digest of the files that hold a step's weights."""
    checksums = self._read_host(step).get("checksums")
    checksums = checksums or list_files(self.folder / str(step) / "arrays").checksums
    return digest({name: x for name, x in checksums.items() if name.startswith("weights/")})

  def _step_named(self, which: Which, steps: list[int]) -> int:
    if isinstance(which, int) or str(which).isdecimal():
      step, stages = int(which), {}
    else:
      host = self.load_host(steps[0])
      if which == "best" and host["best_step"] is None:
        raise UserError(f"{self.folder.parent} has no best checkpoint: none has been evaluated.")
      # The stage that the run is in has got as far as the latest checkpoint.
      stages = ({host["stage"]: steps[0]} if host.get("stage") else {}) | host.get("stage_ends", {})
      step = host["best_step"] if which == "best" else stages.get(which)
    if step not in steps or isinstance(which, bool):
      choices = ", ".join(map(str, ["latest", "best", *stages, *steps[::-1]]))
      wanted = f"of its best step, {step}" if which == "best" else repr(which)
      raise UserError(f"{self.folder.parent} has no checkpoint {wanted}. Choose from: {choices}.")
    return step

  def _write_host(self, step: int, host: dict[str, Any], listed: dict[str, Any]) -> None:
    """Writes host.json, with the sizes and checksums that `listed` has, or else with new ones."""
    path = self.folder / str(step)
    if "checksums" not in listed:
      listed["files"], listed["checksums"] = list_files(path / "arrays")
    stored = json.loads(json.dumps(host | {x: listed[x] for x in ("files", "checksums")}))
    write_json(path / "host.json", stored | {"checksum": digest(stored)})

  def _read_host(self, step: int) -> dict[str, Any]:
    return read_stored(self.folder / str(step) / "host.json")

  def _is_intact(self, step: int) -> bool:
    return step in self._known_intact or not self._damage(step)

  def _damage(self, step: int) -> str | None:
    """Describes what is wrong with a checkpoint, or returns None if it is intact.

    A checkpoint that has no checksums is checked by the sizes of its files.
    """
    self._known_intact.discard(step)
    path = self.folder / str(step)
    try:
      stored = self._read_host(step)
    except UserError:
      return f"The checkpoint {path} is damaged: its host.json is cut short or garbled."
    if {"checksum", "checksums"} & stored.keys() and stored.pop("checksum", "") != digest(stored):
      return f"The checkpoint {path} is damaged: its host.json does not match its checksum."
    expected = Listing(stored.get("files", {}), stored.get("checksums", {}))
    if damage := find_damage(path / "arrays", expected):
      return f"The checkpoint {path} is damaged: arrays/{damage}."
    self._known_intact.add(step)
    return None

  def _finished(self) -> list[int]:
    """Returns the steps that have a checkpoint, newest first."""
    return sorted((int(x.name) for x in self._steps() if (x / "host.json").exists()), reverse=True)

  def _steps(self) -> list[Path]:
    return [path for path in self.folder.glob("*") if path.name.isdecimal()]

  def _delete(self, path: Path) -> None:
    """Deletes only what `save` writes, since a user may have put an export in the folder."""
    self._known_intact.discard(int(path.name))
    if not path.is_dir():
      return
    remove(path / "host.json")
    for part in list(path.iterdir()):
      if part.name == "arrays" or part.name.startswith(("arrays.orbax", ".host.json.")):
        remove(part)
    if not in_bucket(path) and not any(path.iterdir()):
      path.rmdir()


def _save_arrays(path: Path, arrays: dict[str, Tree]) -> None:
  from orbax.checkpoint import v1 as ocp  # Takes seconds to import.

  with writing(path), _orbax_context(arrays), _orbax_safe_path(path) as plain:
    ocp.save_checkpointables(plain / "arrays", arrays)


def _orbax_context(arrays: dict[str, Tree]) -> Any:
  """Returns Orbax's settings. By default it would hold all the arrays in host memory at once."""
  from orbax.checkpoint import v1 as ocp

  class InParts(ocp.options.SerializationStatusCallback):
    """Gives every array the one priority that Orbax's limit on transfers applies to."""

    def key_priority(self, _: Any) -> Any:
      return ocp.options.TransferPriority.ASYNCHRONOUS_DEPRIORITIZED

  context = ocp.Context()
  context.array.saving.use_compression = False  # Weights barely compress, and it is slow.
  context.array.saving.enable_pinned_host_transfer = False  # XLA never gives that memory back.
  memory, sizes = context.memory, [x.size * x.dtype.itemsize for x in jax.tree.leaves(arrays)]
  in_flight = min(max(sum(sizes) // 16, _BYTES_IN_FLIGHT[0]), _BYTES_IN_FLIGHT[1])
  memory.transfer_concurrent_bytes = in_flight
  memory.serialization_status_callback = InParts()
  # Orbax refuses an array that alone is over these two limits.
  memory.write_concurrent_bytes = memory.read_concurrent_bytes = in_flight + max(sizes)
  return context


@contextlib.contextmanager
def _orbax_safe_path(folder: Path) -> Iterator[Path]:
  """Yields `folder`, or a temporary link to it if Orbax would misread its path."""
  if not _MISREAD_BY_ORBAX.search(os.fspath(folder)):
    yield folder
    return
  with tempfile.TemporaryDirectory() as scratch:
    (link := Path(scratch, folder.name)).symlink_to(folder)
    yield link
