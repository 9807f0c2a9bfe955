"""Sends a config to its own loop: that of language models, or MATWM's."""

from collections.abc import Sequence
from typing import Any

from rl4reason.runtime.files import PathLike
from rl4reason.training import rl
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
  return rl.train(config, workdir)


def check(config: AnyConfig) -> None:
  if isinstance(config, MatwmConfig):
    matwm_config.check(config)
  else:
    stage_configs(config)


def plan(config: AnyConfig, devices: Sequence[Any]) -> dict[str, Any]:
  if isinstance(config, MatwmConfig):
    return plan_matwm(config, devices)
  return plan_language(config, devices)
