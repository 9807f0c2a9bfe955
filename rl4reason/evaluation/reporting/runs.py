"""Finds and reads workdirs, and groups the training runs that differ only in their seed."""

import collections
import dataclasses
import itertools
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rl4reason.evaluation.comparable import defining_settings, short_stages
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import PathLike, absolute, read_stored
from rl4reason.workdirs.jsonl import read_rows
from rl4reason.workdirs.kinds import TrainWorkdir

_DEPTH = 3

_log = logging.getLogger(__name__)

Rows = list[dict[str, Any]]


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
  """A training run, which may still be going on."""

  workdir: TrainWorkdir
  config: dict[str, Any]  # Its config.json.
  metrics: Rows  # These and the evaluations also have `tokens`: all that were generated so far.
  evaluations: Rows
  results: dict[str, Any]  # Empty unless the run has finished.

  @property
  def plays(self) -> bool:
    """Whether this is a team's run, which has environment steps and returns in place of text."""
    return self.config.get("kind") == "matwm"

  @property
  def short_stages(self) -> dict[str, int]:
    """The steps of each finished stage that took fewer than config.json now gives it."""
    return short_stages(self.config, self.metrics)

  def held_out(self, step: int) -> Rows:
    """Returns the scored responses of the evaluation at `step`, if the run has stored them."""
    return read_rows(self.workdir.held_out_at(step))

  def boundaries(self) -> dict[int, str]:
    """Returns the steps after which a new stage or a fork began, each with its label."""
    found = {
      before["step"]: after["stage"]
      for before, after in itertools.pairwise(self.metrics)
      if before.get("stage") != after.get("stage")
    }
    return ({self.config["fork"]["step"]: "fork"} if "fork" in self.config else {}) | found


def find_workdirs(folders: Sequence[PathLike]) -> tuple[list[Path], list[Path]]:
  """Returns the workdirs of training, and those of `eval`, that are in or under `folders`."""
  paths = []
  for folder in map(absolute, folders):
    if not (found := list(_workdirs(folder, _DEPTH))):
      raise UserError(
        f"There is no training run or evaluation in {folder}, or up to {_DEPTH} levels below it."
      )
    paths += found
  kinds = dict(paths)
  return [x for x in kinds if kinds[x] != "eval"], [x for x in kinds if kinds[x] == "eval"]


def read_experiments(folders: Sequence[PathLike]) -> dict[str, list[Run]]:
  """Returns the training runs in or under `folders`, grouped under a name for each method."""
  runs = list(map(_read, find_workdirs(folders)[0]))
  groups = grouped(
    filter(_has_digests, runs), lambda x: [defining_settings(x.config), x.short_stages]
  )
  # A run without digests of its inputs also lacks newer keys. It joins a group that it agrees with
  # in all that it has, if there is just one.
  for older in grouped(
    itertools.filterfalse(_has_digests, runs), lambda x: defining_settings(x.config)
  ):
    own = defining_settings(older[0].config)
    alike = [
      x for x in groups if _has_digests(x[0]) and _agrees(own, defining_settings(x[0].config))
    ]
    if len(alike) == 1:
      alike[0].extend(older)
    else:
      groups.append(older)
  groups.sort(key=lambda group: min(map(runs.index, group)))
  if len({group[0].plays for group in groups}) > 1:
    raise UserError("Runs of MATWM and of language models share no metric. Report them apart.")
  names = folder_names([[run.workdir.path for run in group] for group in groups])
  return dict(zip(names, groups, strict=True))


def grouped(items: Iterable[Any], key: Callable[[Any], Any]) -> list[list[Any]]:
  """Groups the items for which `key` gives the same JSON data."""
  groups = collections.defaultdict(list)
  for item in items:
    groups[json.dumps(key(item), sort_keys=True)].append(item)
  return list(groups.values())


def without_seed(path: Path) -> Path:
  """Returns the folder that holds `path` if it is a sweep's seed-N, or else `path`."""
  return path.parent if path.name.startswith("seed-") else path


def folder_names(groups: Sequence[Sequence[Path]]) -> list[str]:
  """Names each group of workdirs by its folders, without the part that all have in common."""
  homes = [[os.fspath(without_seed(path)) for path in group] for group in groups]
  parents = [os.path.dirname(os.path.abspath(home)) for group in homes for home in group]
  root = os.path.commonpath(parents or ["/"])
  return made_distinct(
    [" + ".join(dict.fromkeys(os.path.relpath(x, root) for x in group)) for group in homes]
  )


def made_distinct(names: Sequence[str]) -> list[str]:
  """Returns `names` with a number after each one that is repeated."""
  return [
    name if names.count(name) == 1 else f"{name} ({names[: i + 1].count(name)})"
    for i, name in enumerate(names)
  ]


def _has_digests(run: Run) -> bool:
  return "inputs" in run.config


def _agrees(own: dict[str, Any], other: dict[str, Any]) -> bool:
  return all(other.get(key) == value for key, value in own.items())


def _workdirs(folder: Path, depth: int) -> Iterator[tuple[Path, str]]:
  """Yields each workdir that a report can use, with its kind."""
  if not folder.is_dir():
    return
  workdir = TrainWorkdir(folder)
  if is_run := workdir.exists():
    kind = workdir.stored_config().get("kind", "train")
    if kind == "eval" or workdir.checkpoints.exists() or workdir.metrics.exists():
      yield folder, kind
  if depth:  # A run's folder may hold evaluations of it.
    for inner in sorted(folder.iterdir()):
      is_own = is_run and inner in vars(workdir).values()
      if not inner.name.startswith(".") and not is_own:
        yield from _workdirs(inner, depth - 1)


def _read(path: Path) -> Run:
  workdir = TrainWorkdir(path)
  config = workdir.read_config("train", "matwm")
  results = read_stored(workdir.results) if workdir.results.exists() else {}
  try:
    metrics, evaluations = read_rows(workdir.metrics), read_rows(workdir.evaluations)
    if config.get("kind") == "matwm" and results:
      final = results | {"step": results["steps"]}
      evaluations = sorted([*evaluations, final], key=lambda row: row["step"])
    counts = itertools.accumulate(row.get("generated_tokens", 0) for row in metrics)
    tokens = {0: 0} | {row["step"]: count for row, count in zip(metrics, counts, strict=True)}
    metrics, evaluations = (
      [row | {"tokens": tokens[row["step"]]} for row in rows if row["step"] in tokens]
      for rows in (metrics, evaluations)
    )
  except (ValueError, KeyError, TypeError, AttributeError) as error:
    raise UserError(f"A .jsonl file in {path} is damaged ({error!r:.100}).") from None
  # A run that was given more steps still has the results of its earlier end.
  if not results or results["steps"] != (metrics[-1]["step"] if metrics else 0):
    _log.warning("%s has not finished.", path)
    results = {}
  return Run(workdir, config, metrics, evaluations, results)
