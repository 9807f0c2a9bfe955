"""A run's folder: its layout, its lock, and the config that it was made with."""

import contextlib
import fnmatch
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock

from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import read_json, write_json
from rl4reason.runtime.settings import flatten

# Covers every file in a workdir, checkpoints included.
FORMAT_VERSION = 1


class Workdir:
  def __init__(self, path: str | os.PathLike[str]) -> None:
    if "://" in os.fspath(path):
      raise UserError(f"The workdir {path} is a URL. Give a local folder.")
    self.path = Path(path).expanduser().resolve()
    self.config = self.path / "config.json"
    self.metrics = self.path / "metrics.jsonl"
    self.evaluations = self.path / "evaluations.jsonl"
    self.samples = self.path / "samples.jsonl"
    self.results = self.path / "results.json"
    self.plot = self.path / "reward.png"
    self.train_questions = self.path / "train_questions.txt"
    self.responses = self.path / "responses.jsonl"
    self.pass_plot = self.path / "pass_at_k.png"
    self.base_model = self.path / "base_model"
    self.checkpoints = self.path / "checkpoints"
    self.tensorboard = self.path / "tensorboard"

  def exists(self) -> bool:
    """Whether a run was started here. A Hugging Face folder's config.json has no version."""
    return self.config.is_file() and "format_version" in read_json(self.config)

  def read_config(self, kind: str) -> dict[str, Any]:
    """The stored config, which must be that of a `kind` ("train" or "eval") run."""
    if not self.exists():
      raise UserError(f"{self.path} is not a workdir: no run has written its config.json there.")
    config = read_json(self.config)
    if (version := config.pop("format_version")) != FORMAT_VERSION:
      raise UserError(
        f"{self.path} has format version {version}, and this rl4reason reads version "
        f"{FORMAT_VERSION}. Upgrade rl4reason."
      )
    if (found := config.get("kind", "train")) != kind:
      raise UserError(f"{self.path} is a workdir of `{found}`, and one of `{kind}` is needed here.")
    return config

  def write_config(self, described: dict[str, Any]) -> None:
    write_json(self.config, {"format_version": FORMAT_VERSION, **described})

  @contextlib.contextmanager
  def claim(self, described: dict[str, Any], may_change: Sequence[str]) -> Iterator[None]:
    """Holds the folder for a run of this config. The lock ends with the process, however it ends.

    `may_change` lists patterns of the dotted keys that may differ from the stored config.
    """
    if self.path.exists() and not self.path.is_dir():
      raise UserError(f"The workdir {self.path} is a file. Give a folder.")
    self.path.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(self.path / ".lock")
    try:
      lock.acquire(timeout=0)
    except filelock.Timeout:
      raise UserError(
        f"Another run is live in {self.path}. Stop it, or choose another workdir."
      ) from None
    try:
      if self.exists():
        self._check_unchanged(described, may_change)
      else:
        self._check_unused()
      yield
    finally:
      lock.release()

  def _check_unused(self) -> None:
    ours = (path for path in vars(self).values() if path != self.path)
    if taken := next((path for path in ours if path.exists()), None):
      raise UserError(
        f"{self.path} is not a workdir, and a run would overwrite its {taken.name}. "
        "Choose another workdir."
      )

  def _check_unchanged(self, described: dict[str, Any], may_change: Sequence[str]) -> None:
    old, new = flatten(self.read_config(described.get("kind", "train"))), flatten(described)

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
