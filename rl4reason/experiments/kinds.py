"""Sends a config to its own loop: that of language models, or MATWM's."""

from collections.abc import Iterable, Sequence
from typing import Any

from rl4reason.devices.properties import check_devices
from rl4reason.matwm import config as matwm_config
from rl4reason.matwm import run as matwm
from rl4reason.matwm.config import MatwmConfig
from rl4reason.runtime.files import PathLike
from rl4reason.runtime.settings import describe
from rl4reason.training import defaults, run
from rl4reason.training.config import Config, stage_configs
from rl4reason.training.datasets import Problems
from rl4reason.training.fork import ForkPoint
from rl4reason.training.plan import plan as plan_language

AnyConfig = Config | MatwmConfig


def train(
  config: AnyConfig, workdir: PathLike, *, fork: PathLike | ForkPoint | None = None
) -> dict[str, Any]:
  """Runs an experiment, or resumes it, and returns what it writes to results.json.

  After `jax.distributed.initialize`, call it on every host.

  Args:
    config: the experiment.
    workdir: the folder for its checkpoints and logs.
    fork: a checkpoint of another run to continue from, as "RUN:STEP" or "RUN:STAGE". The step
      count, the data order, the optimiser and the KL reference carry over.
  """
  check(config)
  check_devices()
  point = fork if fork is None or isinstance(fork, ForkPoint) else ForkPoint.parse(fork)
  if isinstance(config, MatwmConfig):
    return matwm.train(config, workdir, point)
  return run.train(config, workdir, point)


def check(config: AnyConfig, overridden: Iterable[str] = ()) -> None:
  """Refuses a bad config, and any of the `overridden` keys that its stages would undo."""
  if isinstance(config, MatwmConfig):
    matwm_config.check(config)
  else:
    stage_configs(config)
    defaults.check_not_overridden(config, overridden)


def check_inputs(config: AnyConfig) -> None:
  """Refuses a bad config, and data that cannot be read. It loads no model and uses no device."""
  check(config)
  if isinstance(config, Config):
    Problems.read(config, stage_configs(config))


def effective_settings(config: AnyConfig) -> Any:
  """Returns JSON data that is equal for two variants of a config if they train the same run."""
  if isinstance(config, MatwmConfig):
    return describe(config)
  return defaults.effective_settings(config)


def plan(config: AnyConfig, devices: Sequence[Any]) -> dict[str, Any]:
  """Compiles a config's programs for `devices`, and reports whether they fit in their memory."""
  if isinstance(config, MatwmConfig):
    return matwm.plan(config, devices)
  return plan_language(config, devices)
