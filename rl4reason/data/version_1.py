"""Identifies examples and weights as a workdir does whose config.json has no `inputs`."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable
from typing import Any

from rl4reason.data.example import Example
from rl4reason.data.images import pictures_in
from rl4reason.runtime import settings
from rl4reason.runtime.files import PathLike, as_path
from rl4reason.workdirs.workdir import Workdir

_SAMPLED_BYTES = 2**16


def as_seen(example: Example) -> Example:
  """Returns an example as such a run sees it: from its first turn, and without its history."""
  return dataclasses.replace(example.from_first_turn(), history=()) if example.history else example


def examples_digest(examples: Iterable[Example]) -> str:
  """Returns the digest by which such an evaluation knows its examples."""
  digest = hashlib.sha256()
  for example in map(as_seen, examples):
    images = [*example.images, *pictures_in(x for t in example.earlier_turns for x in t.reply)]
    more = [turn.text for turn in example.earlier_turns] + [image.key for image in images]
    digest.update(json.dumps([example.question, example.answer, example.solution, *more]).encode())
  return digest.hexdigest()[:16]


def data_digest(sets: Iterable[Iterable[Example]]) -> str:
  """Returns the digest of the training sets and the held-out set, as its checkpoints hold it."""
  return settings.digest(list(map(examples_digest, sets)))


def weights_mark(model: PathLike, checkpoint: Any, *, is_served: bool) -> str:
  """Returns the text by which such an evaluation knows its model."""
  if is_served:
    return f"{model} on a server"
  if not (folder := as_path(model)).is_dir():
    return str(model)
  if (run := Workdir(folder)).exists():
    from rl4reason.workdirs.checkpoints import Checkpoints  # A server's client needs no JAX.

    settled = {name: x for name, x in run.read_config("train").items() if name != "steps"}
    return f"step {Checkpoints(run.checkpoints).find(checkpoint)} of {settings.digest(settled)}"
  mark = hashlib.sha256()
  for path in sorted(folder.glob("*.safetensors")):
    with path.open("rb") as file:
      for place in range(64):
        file.seek(path.stat().st_size * place // 64)
        mark.update(file.read(_SAMPLED_BYTES))
  return mark.hexdigest()[:16]
