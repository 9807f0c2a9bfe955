"""Sends a config to its own loop: that of language models, or MATWM's."""

from collections.abc import Iterable, Sequence
from typing import Any

from rl4reason.runtime.files import PathLike
from rl4reason.runtime.settings import describe
from rl4reason.training import ignored_keys, loop
from rl4reason.training.config import Config, stage_configs
from rl4reason.training.plan import plan as plan_language
from rl4reason.world_model import config as matwm_config
from rl4reason.world_model import run as matwm
from rl4reason.world_model.config import MatwmConfig
from rl4reason.world_model.plan import plan as plan_matwm

AnyConfig = Config | MatwmConfig


def train(config: AnyConfig, workdir: PathLike) -> dict[str, Any]:
  """Runs an experiment, or resumes it, and returns what it writes to results.json.

  After `jax.distributed.initialize`, call it on every host.
  """
  if isinstance(config, MatwmConfig):
    return matwm.train(config, workdir)
  return loop.train(config, workdir)


def check(config: AnyConfig, overridden: Iterable[str] = ()) -> None:
  """Refuses a bad config, and any of the `overridden` keys that its stages would undo."""
  if isinstance(config, MatwmConfig):
    matwm_config.check(config)
  else:
    stage_configs(config)
    ignored_keys.check_not_overridden(config, overridden)


def effective_settings(config: AnyConfig) -> Any:
  """Returns JSON data that is equal for two variants of a config if they train the same run."""
  if isinstance(config, MatwmConfig):
    return describe(config)
  return ignored_keys.effective_settings(config)


def plan(config: AnyConfig, devices: Sequence[Any]) -> dict[str, Any]:
  if isinstance(config, MatwmConfig):
    return plan_matwm(config, devices)
  return plan_language(config, devices)
