"""Reads training workdirs, and groups the runs that differ only in their seed."""

import collections
import dataclasses
import fnmatch
import itertools
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rl4reason.evaluation.workdirs import TrainWorkdir
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import PathLike, absolute, read_json, read_stored
from rl4reason.runtime.metrics import read_rows
from rl4reason.runtime.settings import flatten

_log = logging.getLogger(__name__)
_DEPTH = 3
_INCIDENTAL: tuple[str, ...] = (
  "seed",
  "checkpoint_every",
  "mesh.*",
  "logging.*",
  "micro_batch_tokens",
)
_INCIDENTAL += ("allow_edits",)

Rows = list[dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Run:
  path: Path
  config: dict[str, Any]  # By dotted key.
  metrics: Rows  # These and the evaluations also have `tokens`: all that were generated so far.
  evaluations: Rows
  samples: Rows  # The last group that was written down.
  finished: bool

  @property
  def plays(self) -> bool:
    """Whether this is a team's run, which has environment steps and returns in place of text."""
    return self.config.get("kind") == "matwm"


def read_experiments(folders: Sequence[PathLike]) -> dict[str, list[Run]]:
  """The runs in or under `folders`, by a name for each config."""
  paths = []
  for folder in map(absolute, folders):
    if not (found := list(_workdirs(folder, _DEPTH))):
      raise UserError(f"There is no training run in {folder}, or up to {_DEPTH} levels below it.")
    paths += found
  by_settings = _grouped(map(_read, dict.fromkeys(paths)), lambda key: "inputs." not in key)
  groups = []
  for runs in by_settings:
    # Runs without digests of their inputs cannot be told apart, so they join the one kind there is.
    kinds = _grouped(filter(_has_digests, runs), lambda key: True)
    older = [run for run in runs if not _has_digests(run)]
    groups += [runs] if len(kinds) < 2 else [*kinds, *filter(None, [older])]
  if len({runs[0].plays for runs in groups}) > 1:
    raise UserError("Runs of MATWM and of language models share no metric. Report them apart.")
  return dict(zip(_names(groups), groups, strict=True))


def _grouped(runs: Iterable[Run], counts: Callable[[str], bool]) -> list[list[Run]]:
  """Groups the runs that agree in every essential key that `counts`."""
  groups = collections.defaultdict(list)
  for run in runs:
    values = {key: x for key, x in essentials(run.config).items() if counts(key)}
    groups[json.dumps(values, sort_keys=True)].append(run)
  return list(groups.values())


def _has_digests(run: Run) -> bool:
  return "inputs.data" in run.config


def essentials(config: dict[str, Any]) -> dict[str, Any]:
  """Without the seed and the keys that change no result. Each seed may start from its own run."""
  kept = {
    k: x for k, x in config.items() if not any(fnmatch.fnmatchcase(k, y) for y in _INCIDENTAL)
  }
  if (start := kept.get("model.path")) and start.endswith(own := f"/seed-{config.get('seed')}"):
    kept["model.path"] = start.removesuffix(own)
    kept.pop("inputs.weights", None)
  return kept


def _workdirs(folder: Path, depth: int) -> Iterator[Path]:
  if (workdir := TrainWorkdir(folder)).exists():
    yield from [folder] if workdir.checkpoints.exists() or workdir.metrics.exists() else []
  elif depth and folder.is_dir():
    for inner in sorted(folder.iterdir()):
      yield from _workdirs(inner, depth - 1) if not inner.name.startswith(".") else ()


def _read(path: Path) -> Run:
  workdir = TrainWorkdir(path)
  config = flatten(workdir.read_config("train", "matwm"))
  try:
    metrics, evaluations, samples = map(
      read_rows, (workdir.metrics, workdir.evaluations, workdir.samples)
    )
    if config.get("kind") == "matwm" and workdir.results.exists():
      final = read_json(workdir.results)
      evaluations = sorted(
        [*evaluations, final | {"step": final["steps"]}], key=lambda x: x["step"]
      )
    counts = itertools.accumulate(row.get("generated_tokens", 0) for row in metrics)
    tokens = {0: 0} | {row["step"]: count for row, count in zip(metrics, counts, strict=True)}
    metrics, evaluations = (
      [row | {"tokens": tokens[row["step"]]} for row in rows if row["step"] in tokens]
      for rows in (metrics, evaluations)
    )
    samples = [row for row in samples if row["step"] == samples[-1]["step"]]
  except (ValueError, KeyError, TypeError, AttributeError) as error:
    raise UserError(f"A .jsonl file in {path} is damaged ({error!r:.100}).") from None
  # A run that was given more steps still has the results of its earlier end.
  last = metrics[-1]["step"] if metrics else 0
  if not (finished := workdir.results.exists() and read_stored(workdir.results)["steps"] == last):
    _log.warning("%s has not finished.", path)
  return Run(path, config, metrics, evaluations, samples, finished)


def _names(groups: Sequence[Sequence[Run]]) -> list[str]:
  """Each group's folder, without the part that all have in common, and without a sweep's seed."""
  homes = [
    [str(run.path.parent if run.path.name.startswith("seed-") else run.path) for run in group]
    for group in groups
  ]
  root = os.path.commonpath([Path(home).parent for group in homes for home in group])
  names = [" + ".join(dict.fromkeys(os.path.relpath(x, root) for x in group)) for group in homes]
  return [
    name if names.count(name) == 1 else f"{name} ({names[: i + 1].count(name)})"
    for i, name in enumerate(names)
  ]
