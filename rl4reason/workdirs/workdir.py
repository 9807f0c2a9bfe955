"""A run's folder: its shared files, its lock, and the check that a run resumes with its config.

A bucket has no file locks, so a lease stands in: an object that its holder rewrites.
Holders are numbered, and only one claimant can create the object with the next number. A lease has
expired once a claimant has seen it unchanged for `LIFE_SECONDS`, so no two clocks are compared.
"""

import contextlib
import fnmatch
import json
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any, Self

import filelock

from rl4reason.runtime import hosts
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import (
  PathLike,
  absolute,
  create_exclusively,
  in_bucket,
  read_json,
  read_stored,
  write_json,
)
from rl4reason.runtime.settings import digest, flatten, hidden_like, without_defaults

LIFE_SECONDS = 60.0
_RENEWALS = 6  # How many times the holder renews the lease in `LIFE_SECONDS`.
_RELEASED = b"released"

# The version of the format of every file in a workdir, checkpoints included.
FORMAT_VERSION = 1
# The entries of config.json that record a run's history rather than its settings.
_NOT_SETTINGS = ("inputs", "edits", "fork", "trained_by", "reader_version")


class Taken(Exception):
  """Another live process holds the lease."""


class Lease:
  """A lease that this process holds, and that a background thread renews until it is released."""

  def __init__(self, folder: Path) -> None:
    """Takes the lease or raises `Taken`. If its holder was killed, this waits for it to expire."""
    self._folder = folder
    last = max(self._numbers(), default=0)
    if last:
      self._wait_until_free(folder / str(last))
    self._number, self._renewed = last + 1, time.time()
    if not create_exclusively(folder / str(self._number), uuid.uuid4().hex.encode()):
      raise Taken
    self._lost, self._done, self._lock = False, threading.Event(), threading.Lock()
    self._thread = threading.Thread(target=self._keep, daemon=True)
    self._thread.start()

  def check(self) -> None:
    """Raises a `UserError` if another run has taken the lease. Call this before writing.

    A process can lose its lease while it is suspended or cut off from the bucket.
    """
    if time.time() - self._renewed > LIFE_SECONDS / 2:
      self._renew()
    if self._lost:
      raise UserError(f"Another run has taken over {self._folder.parent}, so this one stops.")

  def release(self) -> None:
    """Stops renewing the lease, and marks it so that the next claimant need not wait."""
    self._done.set()
    self._thread.join()
    (self._folder / str(self._number)).write_bytes(_RELEASED)

  def _numbers(self) -> list[int]:
    return [int(path.name) for path in self._folder.glob("*") if path.name.isdecimal()]

  def _wait_until_free(self, path: Path) -> None:
    """Waits until the lease at `path` is released or expires. Raises `Taken` if it is renewed."""
    seen, deadline = path.read_bytes(), time.monotonic() + LIFE_SECONDS
    while (now := path.read_bytes()) != _RELEASED:
      if now != seen:
        raise Taken
      if time.monotonic() > deadline:
        return
      time.sleep(LIFE_SECONDS / 30)

  def _keep(self) -> None:
    while not self._done.wait(LIFE_SECONDS / _RENEWALS) and not self._lost:
      with contextlib.suppress(Exception):  # If an outage lasts, `check` reports it.
        self._renew()

  def _renew(self) -> None:
    with self._lock:
      started = time.time()
      (self._folder / str(self._number)).write_bytes(uuid.uuid4().hex.encode())
      self._lost = max(self._numbers()) > self._number
      self._renewed = started


class Workdir:
  """The folder of one run, with the paths of the files that every kind of run shares.

  Each kind of run names its other files as attributes of a subclass. A new run refuses a folder in
  which any of those paths already exists.
  """

  def __init__(self, path: PathLike) -> None:
    self.path = absolute(path)
    self._lease: Lease | None = None
    self.config = self.path / "config.json"
    self.results = self.path / "results.json"
    self.metrics = self.path / "metrics.jsonl"
    self.evaluations = self.path / "evaluations.jsonl"
    self.checkpoints = self.path / "checkpoints"
    self.base_model = self.path / "base_model"
    self.tensorboard = self.path / "tensorboard"
    self.wandb_run = self.path / "wandb_run.json"

  @classmethod
  def named_for(cls, described: dict[str, Any], ignored: Sequence[str]) -> Self:
    """Returns a default workdir under runs/, so that repeating a command finds the same folder.

    Args:
      described: the run's config as JSON, with its `kind`. The name holds a digest of it.
      ignored: the top-level keys that do not affect the name.
    """
    own = {name: x for name, x in without_defaults(described).items() if name not in ignored}
    return cls(f"runs/{described['kind']}-{digest(own)[:8]}")

  def exists(self) -> bool:
    """Returns whether a run has been started in this folder."""
    # A Hugging Face model folder also has a config.json, but without a format version.
    return self.config.is_file() and "format_version" in read_json(self.config)

  def read_config(self, *kinds: str) -> dict[str, Any]:
    """Returns the stored config.

    Args:
      *kinds: the kinds of run that the caller accepts, such as "train" or "eval".

    Raises:
      UserError: if the folder holds no run, a run of another kind, or an unknown format version.
    """
    if not self.exists():
      raise UserError(f"{self.path} is not a workdir: no run has written its config.json there.")
    config = read_stored(self.config)
    if (version := config.pop("format_version")) != FORMAT_VERSION:
      raise UserError(
        f"{self.path} has format version {version}, and this rl4reason reads version "
        f"{FORMAT_VERSION}. Upgrade rl4reason."
      )
    if (found := config.get("kind", "train")) not in kinds:
      raise UserError(
        f"{self.path} is a workdir of `{found}`, and one of `{kinds[0]}` is needed here."
      )
    return config

  def stored_config(self) -> dict[str, Any]:
    """Returns the stored config of a run of any kind, or {} if none has been started here."""
    return self.read_config(read_json(self.config).get("kind", "train")) if self.exists() else {}

  def write_config(self, described: dict[str, Any]) -> None:
    """Writes `described`, the run's config as JSON, to config.json with the format version."""
    write_json(self.config, {"format_version": FORMAT_VERSION, **described})

  @contextlib.contextmanager
  def claim(self, described: dict[str, Any], may_change: Sequence[str]) -> Iterator[None]:
    """Locks the folder while the block runs, after `check_config` has accepted the arguments."""
    with self.locked():
      self.check_config(described, may_change)
      yield

  @contextlib.contextmanager
  def locked(self) -> Iterator[None]:
    """Keeps other runs out of the folder while the block runs. A crash also frees the lock."""
    try:
      lock = self._lock()
    except (filelock.Timeout, Taken):
      raise UserError(
        f"Another run is live in {self.path}. Stop it, or choose another workdir."
      ) from None
    try:
      yield
    finally:
      lock.release()

  def check_config(self, described: dict[str, Any], may_change: Sequence[str]) -> None:
    """Refuses a folder that holds another config's run, or files that a run would overwrite.

    Args:
      described: the new run's config as JSON.
      may_change: patterns, such as "server.*", of the keys that may differ from the stored config.
    """
    if self.exists():
      self._check_unchanged(described, may_change)
    else:
      self._check_unused()

  def check_held(self) -> None:
    """Raises if another run has taken over the folder. Only a lock in a bucket can expire."""
    if self._lease:
      self._lease.check()

  def write(self, function: Callable[..., Any], *args: Any) -> None:
    """Calls `function(*args)` on the primary host, after checking that this run holds the lock.

    Every host must call this method, so that all of them learn of a failure.
    """

    def write() -> None:
      self.check_held()
      function(*args)

    hosts.on_primary(write)

  def _lock(self) -> filelock.BaseFileLock | Lease:
    if in_bucket(self.path):
      try:
        self._lease = Lease(self.path / ".leases")
      except Taken:
        raise
      except Exception as error:  # The storage clients share no exception type.
        raise UserError(
          f"Cannot write to {self.path} ({error!r:.200}). Check the bucket's name and your login."
        ) from error
      return self._lease
    if self.path.exists() and not self.path.is_dir():
      raise UserError(f"The workdir {self.path} is a file. Give a folder.")
    self.path.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(self.path / ".lock")
    lock.acquire(timeout=0)
    return lock

  def _check_unused(self) -> None:
    ours: Iterator[Any] = (
      path for path in vars(self).values() if isinstance(path, PurePath) and path != self.path
    )
    if taken := next((path for path in ours if path.exists()), None):
      raise UserError(
        f"{self.path} is not a workdir, and a run would overwrite its {taken.name}. "
        "Choose another workdir."
      )

  def _check_unchanged(self, described: dict[str, Any], may_change: Sequence[str]) -> None:
    differences = [
      f"  {key}: {show_change(*change)}"
      for key, change in config_changes(
        self.read_config(described.get("kind", "train")), described
      ).items()
      if not any(fnmatch.fnmatchcase(key, pattern) for pattern in may_change)
    ]
    if differences:
      raise UserError(
        "\n".join([f"{self.path} holds a run with another config:", *differences])
        + f"\nUndo that, or choose another workdir. These may change: {', '.join(may_change)}."
      )


def config_changes(stored: dict[str, Any], described: dict[str, Any]) -> dict[str, list[Any]]:
  """Returns the old and new value of each dotted key in which `described` is not as `stored`."""
  old = dotted_keys(hidden_like(stored, described))
  new = dotted_keys(without_defaults(described, unless_in=stored))
  return {
    key: [old.get(key), new.get(key)]
    for key in sorted(old.keys() | new.keys())
    if old.get(key) != new.get(key) and key.partition(".")[0] not in _NOT_SETTINGS
  }


def dotted_keys(described: dict[str, Any]) -> dict[str, Any]:
  """Returns a config's values by dotted key. Those of a stage are under `stages.NAME`."""
  flat, stages = flatten(described), described.get("stages")
  if isinstance(stages, list):
    flat["stages"] = [stage["name"] for stage in stages]
    for stage in stages:
      own = stage.get("changes", {}) | {"steps": stage.get("steps")}
      flat |= flatten(own, f"stages.{stage['name']}.")
  return flat


def show_change(old: Any, new: Any) -> str:
  """Returns a change of a setting as text for a message."""
  return " -> ".join("(not set)" if x is None else json.dumps(x) for x in (old, new))
