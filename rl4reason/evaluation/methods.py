"""Decides which runs are seeds of one method, from their stored configs."""

import collections
import fnmatch
import os
from collections.abc import Iterable
from typing import Any

from rl4reason.runtime.files import PathLike, as_path, read_stored
from rl4reason.runtime.settings import digest
from rl4reason.workdirs.jsonl import read_lines
from rl4reason.workdirs.workdir import Workdir, dotted_keys

# Runs of one method may differ in these.
_INCIDENTAL = (
  *("seed", "checkpoint_every", "keep_every", "mesh.*", "logging.*", "micro_batch_tokens"),
  *(
    "allow_edits",
    "model.remat",
    "*sampling.max_rows",
    "fork.*",
    "data.check_reward",
    "reader_version",
  ),
)


def defining_settings(stored: dict[str, Any]) -> dict[str, Any]:
  """Returns the dotted keys of a training run's config.json that make it the method that it is.

  Each seed may start from a run of its own. A fork also counts by when and what it changed.
  """
  kept = {key: x for key, x in dotted_keys(stored).items() if not _is_incidental(key)}
  if (start := kept.get("model.path")) and start.endswith(own := f"/seed-{stored.get('seed')}"):
    kept["model.path"] = start.removesuffix(own)
    kept.pop("inputs.weights", None)
  return kept | _before_fork(stored.get("fork"))


def _before_fork(fork: dict[str, Any] | None) -> dict[str, Any]:
  """Returns the settings that held before a fork and any earlier ones, with the steps of those."""
  if not fork:
    return {}
  before = {
    f"until_step_{fork['step']}.{key}": old
    for key, (old, _) in fork["changes"].items()
    if not (fork["is_shared"] or _is_incidental(key) or key == "steps")
  }
  return _before_fork(fork.get("parent_fork")) | before


def short_stages(config: dict[str, Any], metrics: Iterable[dict[str, Any]]) -> dict[str, int]:
  """Returns the steps of each stage that ended before the length that `config` gives it.

  That happens when `steps` is raised after the stage has ended, since it caps every stage.
  """
  taken = collections.Counter(row.get("stage") for row in metrics)
  stages = [x for x in config.get("stages") or () if isinstance(x, dict) and x["name"] in taken]
  planned = {
    x["name"]: min(config["steps"], x.get("steps") or config["steps"]) for x in stages[:-1]
  }
  return {name: taken[name] for name, steps in planned.items() if taken[name] < steps}


def trained_by(model: PathLike) -> dict[str, Any] | None:
  """Describes the training run that `model` is, or returns None if it is no run.

  Returns:
    Its `path`, a digest of its `method` and its `seed`. `unfinished_at` is how many steps it has
    taken, or None if it has finished.
  """
  if not (as_path(model).is_dir() and (workdir := Workdir(model)).exists()):
    return None
  stored, steps = workdir.read_config("train"), sum(1 for _ in read_lines(workdir.metrics))
  is_finished = workdir.results.exists() and read_stored(workdir.results)["steps"] == steps
  return {
    "path": os.fspath(workdir.path),
    "method": digest(defining_settings(stored)),
    "seed": stored.get("seed", 0),
    "unfinished_at": None if is_finished else steps,
  }


def _is_incidental(key: str) -> bool:
  return any(fnmatch.fnmatchcase(key, pattern) for pattern in _INCIDENTAL)
