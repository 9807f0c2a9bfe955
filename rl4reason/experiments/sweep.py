"""Runs every combination of some configs, values and seeds, each in a workdir of its own."""

import collections
import itertools
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rl4reason.evaluation.comparable import short_stages
from rl4reason.experiments.config_files import load_config
from rl4reason.experiments.kinds import AnyConfig, check, effective_settings, train
from rl4reason.runtime import settings
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import PathLike, as_path
from rl4reason.training.config import Config, stage_configs
from rl4reason.training.fork import CannotFork, ForkPoint
from rl4reason.workdirs.identity import code_digest
from rl4reason.workdirs.jsonl import read_rows
from rl4reason.workdirs.workdir import Workdir

MAX_RUNS = 1000

_log = logging.getLogger(__name__)


def planned_runs(
  configs: Sequence[str],
  seeds: Sequence[int],
  varied: Mapping[str, Sequence[str]],
  changes: Mapping[str, Any],
) -> dict[str, AnyConfig]:
  """Returns checked configs by their folders, NAME/seed-N. Each seed runs before the next does."""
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
  """Trains the runs in order, and returns each one's results, or its `error` if it failed.

  A run whose first stages an earlier run has already trained is forked from the end of those.
  """
  for folder, config in runs.items():
    _check_stages_can_grow(config, Workdir(as_path(workdir) / folder))
  results: dict[str, dict[str, Any]] = {}
  # Training may move a reward's counters, so all the digests are taken before any of it.
  digests = {folder: stage_digests(config) for folder, config in runs.items()}
  trained: dict[str, ForkPoint] = {}  # By the digest of the stages up to that point.
  for number, (folder, config) in enumerate(runs.items(), 1):
    _log.info("Run %d of %d: %s", number, len(runs), folder)
    path, shared = as_path(workdir) / folder, [x for x in digests[folder].values() if x in trained]
    try:
      results[folder] = _train_sharing(config, path, trained[shared[-1]] if shared else None)
    except UserError as error:
      _log.error("%s failed: %s", folder, error)
      results[folder] = {"error": str(error)}
      continue
    for stage, digest in digests[folder].items():
      trained.setdefault(digest, ForkPoint(path, stage, is_shared=True))
  return results


def _check_stages_can_grow(config: AnyConfig, workdir: Workdir) -> None:
  """Refuses to resume a run that could not train what a new run of the same config would."""
  if not workdir.exists():
    return
  for name, steps in short_stages(settings.describe(config), read_rows(workdir.metrics)).items():
    raise UserError(
      f"{workdir.path} has ended its stage '{name}' after {steps} steps, and a new run would give "
      f"it more, so the runs could not be compared. Sweep in a new workdir."
    )


def _train_sharing(config: AnyConfig, path: Path, shared: ForkPoint | None) -> dict[str, Any]:
  if shared and not Workdir(path).exists():
    try:
      return train(config, path, fork=shared)
    except CannotFork as error:
      _log.info("This run trains all of its stages itself. %s", error)
  return train(config, path)


def stage_digests(config: AnyConfig) -> dict[str, str]:
  """Returns for each stage a digest of all that decides the run up to the end of that stage."""
  if not isinstance(config, Config) or not config.stages:
    return {}
  # Every stage is evaluated under these.
  limits = ("stop", "max_new_tokens", "max_turn_tokens", "max_observation_tokens")
  so_far: list[Any] = [
    config.held_out_reward,
    config.prompt,
    config.agent or config.environment,
    config.data.eval,
  ]
  so_far += [config.data.max_prompt_tokens, *(getattr(config.sampling, x) for x in limits)]
  digests = {}
  for (name, stage), values in zip(
    stage_configs(config).items(), effective_settings(config), strict=False
  ):
    code = (
      stage.reward,
      stage.guide,
      stage.agent or stage.environment,
      stage.prompt.tools,
      stage.data,
    )
    maths = stage.objective.advantage, stage.objective.loss, stage.optimizer.transform
    so_far += [name, values, *code, *maths]
    digests[name] = code_digest(so_far)
  return digests
