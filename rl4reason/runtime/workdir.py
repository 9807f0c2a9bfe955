"""A run's folder: its layout, its lock, and the config that it was made with."""

import contextlib
import fnmatch
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath
from typing import Any

import filelock

from rl4reason.runtime import hosts
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import (
  PathLike,
  absolute,
  in_bucket,
  read_json,
  read_stored,
  write_json,
)
from rl4reason.runtime.lease import Lease, Taken
from rl4reason.runtime.settings import digest, flatten, hidden_like, without_defaults

# Covers every file in a workdir, checkpoints included.
FORMAT_VERSION = 1


class Workdir:
  def __init__(self, path: PathLike) -> None:
    self.path = absolute(path)
    self._lease: Lease | None = None
    self.config = self.path / "config.json"
    self.metrics = self.path / "metrics.jsonl"
    self.evaluations = self.path / "evaluations.jsonl"
    self.samples = self.path / "samples.jsonl"
    self.results = self.path / "results.json"
    self.plot = self.path / "reward.png"
    self.train_questions = self.path / "train_questions.txt"
    self.responses = self.path / "responses.jsonl"
    self.generations = self.path / "generations"
    self.pass_plot = self.path / "pass_at_k.png"
    self.rollouts = self.path / "rollouts.html"
    self.rh_auc_plot = self.path / "rh_auc.png"
    self.attention = self.path / "attention.json"
    self.attention_plot = self.path / "attention.png"
    self.journal = self.path / "journal.jsonl"
    self.submissions = self.path / "submissions"
    self.submission = self.path / "submission.csv"
    self.solution = self.path / "solution.py"
    self.tree_page = self.path / "tree.html"
    self.episodes = self.path / "episodes.jsonl"
    self.contact_sheet = self.path / "contact_sheet.png"
    self.tfds = self.path / "tfds"
    self.film = self.path / "team.gif"
    self.forecast = self.path / "imagined.png"
    self.base_model = self.path / "base_model"
    self.checkpoints = self.path / "checkpoints"
    self.tensorboard = self.path / "tensorboard"

  @classmethod
  def named_for(cls, described: dict[str, Any], ignored: Sequence[str]) -> "Workdir":
    """Returns a workdir under runs/ that the same settings and inputs find again."""
    own = {name: x for name, x in without_defaults(described).items() if name not in ignored}
    return cls(f"runs/{described['kind']}-{digest(own)[:8]}")

  def exists(self) -> bool:
    """Whether a run was started here. A Hugging Face folder's config.json has no version."""
    return self.config.is_file() and "format_version" in read_json(self.config)

  def holds_questions(self) -> bool:
    """Whether `robo2vlm` wrote a data set here."""
    return self.exists() and read_json(self.config).get("kind") == "robo2vlm"

  def read_config(self, *kinds: str) -> dict[str, Any]:
    """The stored config, whose run must be of one of the `kinds`, such as "train" or "eval"."""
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
    """Returns the stored config of a run of any kind, or nothing if none has begun here."""
    return self.read_config(read_json(self.config).get("kind", "train")) if self.exists() else {}

  def write_config(self, described: dict[str, Any]) -> None:
    write_json(self.config, {"format_version": FORMAT_VERSION, **described})

  @contextlib.contextmanager
  def claim(self, described: dict[str, Any], may_change: Sequence[str]) -> Iterator[None]:
    """Holds the folder for a run of this config; see `locked` and `check_config`."""
    with self.locked():
      self.check_config(described, may_change)
      yield

  @contextlib.contextmanager
  def locked(self) -> Iterator[None]:
    """Keeps other runs out of the folder. The lock ends with the process, however it ends."""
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

    `may_change` lists patterns of the dotted keys that may differ from the stored config.
    """
    if self.exists():
      self._check_unchanged(described, may_change)
    else:
      self._check_unused()

  def check_held(self) -> None:
    """Raises if another run has taken the folder since `claim`, as it may in a bucket."""
    if self._lease:
      self._lease.check()

  def write(self, function: Callable[..., Any], *args: Any) -> None:
    """Every host calls this. Host 0 runs `function`, if the folder is still this run's."""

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
      except Exception as error:  # The client libraries have no common error.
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
    stored = self.read_config(described.get("kind", "train"))
    stored = {key: x for key, x in stored.items() if key not in ("inputs", "edits")}
    old = flatten(hidden_like(stored, described))
    new = flatten(without_defaults(described, unless_in=stored))

    def shown(values: dict[str, Any], key: str) -> str:
      return json.dumps(values[key]) if key in values else "(not set)"

    differences = [
      f"  {key}: {shown(old, key)} -> {shown(new, key)}"
      for key in sorted(old.keys() | new.keys())
      if old.get(key) != new.get(key) and not any(fnmatch.fnmatchcase(key, k) for k in may_change)
    ]
    if differences:
      raise UserError(
        "\n".join([f"{self.path} holds a run with another config:", *differences])
        + f"\nUndo that, or choose another workdir. These may change: {', '.join(may_change)}."
      )
