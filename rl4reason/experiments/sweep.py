"""Runs every combination of some configs, values and seeds, each in a workdir of its own."""

import collections
import itertools
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rl4reason.experiments.config_files import load_config
from rl4reason.experiments.kinds import AnyConfig, check, effective_settings, train
from rl4reason.runtime import settings
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import PathLike, as_path

MAX_RUNS = 1000

_log = logging.getLogger(__name__)


def planned_runs(
  configs: Sequence[str],
  seeds: Sequence[int],
  varied: Mapping[str, Sequence[str]],
  changes: Mapping[str, Any],
) -> dict[str, AnyConfig]:
  """Checked configs by their folders, NAME/seed-N. All run with one seed before any has two."""
  if clash := varied.keys() & changes.keys() or {"seed"} & {*varied, *changes}:
    raise UserError(f"{min(clash)} is set twice. Seeds go in --seeds, and a key is varied or set.")
  combinations: Any = itertools.product(seeds, configs, *varied.values())
  if len(points := list(itertools.islice(combinations, MAX_RUNS + 1))) > MAX_RUNS:
    raise UserError(f"A sweep has at most {MAX_RUNS} runs.")
  runs = []
  arms: dict[str, str] = {}  # Each one's label, by what it would train.
  for seed, name, *values in points:
    config, own = load_config(name), dict(zip(varied, values, strict=True))
    label = ",".join([Path(name).stem, *(f"{key}={value}" for key, value in own.items())])
    try:
      settings.override(config, {**changes, **own, "seed": seed})
      check(config, [*changes, *own])
    except UserError as error:
      raise UserError(f"{label}: {error}") from None
    effect = settings.digest([seed, name, effective_settings(config)])
    if arms.setdefault(effect, label) != label:
      raise UserError(
        f"{arms[effect]} and {label} would be the same run: the values are equal, or with this "
        "config's method, objective and stages the key has no effect."
      )
    runs.append((re.sub(r"[^\w.,=+-]", "_", label) + f"/seed-{seed}", config))
  folder, count = collections.Counter(folder for folder, _ in runs).most_common(1)[0]
  if count > 1:
    raise UserError(f"{count} runs would share the folder {folder}. Name each once, and apart.")
  return dict(runs)


def sweep(runs: Mapping[str, AnyConfig], workdir: PathLike) -> dict[str, dict[str, Any]]:
  """Each run's results, or its `error`: one that fails does not keep the others from running."""
  results = {}
  for number, (folder, config) in enumerate(runs.items(), 1):
    _log.info("Run %d of %d: %s", number, len(runs), folder)
    try:
      results[folder] = train(config, as_path(workdir) / folder)
    except UserError as error:
      _log.error("%s failed: %s", folder, error)
      results[folder] = {"error": str(error)}
  return results
