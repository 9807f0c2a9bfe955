"""Builds a config for a run that has no config file, to suit its model, data and devices."""

import logging
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from rl4reason.devices.properties import check_devices
from rl4reason.models.attention.packing import power_of_two
from rl4reason.models.loading import architecture_of, tokenizer_of
from rl4reason.runtime import settings
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import PathLike
from rl4reason.training.config import Config, stage_configs
from rl4reason.training.datasets import Problems
from rl4reason.training.plan import SUGGESTED_LORA_RANK, sized_stages
from rl4reason.workdirs.workdir import Workdir

_CHOSEN = (
  *("prompt.template", "sampling.max_new_tokens", "prompts_per_step", "evaluation.every"),
  *("evaluation.problems", "model.lora_rank", "optimizer.learning_rate"),
)
_LORA_RATE = 1e-5  # Adapters need about ten times the rate of full training.
_MEASURED_SOLUTIONS = 256

_log = logging.getLogger(__name__)


def _bare_config(overrides: Mapping[str, Any]) -> Config:
  """Returns `Config()` with `overrides`, which must name a model and a training set."""
  settings.override(config := Config(), overrides)
  if config.model.path is None or config.data.train is None:
    raise UserError(
      "Give --config.model.path=MODEL and --config.data.train=FILE, or a whole --config."
    )
  return config


def suited_config(overrides: Mapping[str, Any], workdir: PathLike) -> Config:
  """Returns the default config with `overrides`, adapted to its model, its data and the devices.

  A key that `overrides` sets is never changed. A run that has begun in `workdir` keeps the choices
  that it began with, on any device.
  """
  config = _bare_config(overrides)

  def choose(values: Mapping[str, Any]) -> dict[str, Any]:
    chosen = {key: x for key, x in values.items() if key not in overrides}
    settings.override(config, chosen)
    return chosen

  if stored := settings.flatten(Workdir(workdir).stored_config()):
    choose({key: stored[key] for key in _CHOSEN if key in stored})
    return config
  (examples,) = Problems.read(config, stage_configs(config)).train.values()
  check_devices()
  is_cpu, tokenizer = jax.default_backend() == "cpu", tokenizer_of(config.model)
  template = str(tokenizer.hf.chat_template or "")
  tokens = (256 if is_cpu else 1024) * (4 if "<think>" in template else 1)
  lengths = [len(tokenizer.encode(x.solution or "")) for x in examples[:_MEASURED_SOLUTIONS]]
  tokens = max(tokens, power_of_two(int(np.percentile(lengths, 90))))
  chosen = choose(
    {
      **({} if template else {"prompt.template": "math"}),
      "sampling.max_new_tokens": min(tokens, architecture_of(config.model).context // 2),
      "prompts_per_step": 4 if is_cpu else 32,
      "evaluation.every": 25,
      "evaluation.problems": 64 if is_cpu else 1024,
    }
  )
  if config.algorithm.has_gradient and not sized_stages(config, jax.devices())[0].fits():
    chosen |= choose({"model.lora_rank": SUGGESTED_LORA_RANK})
  if config.model.lora_rank:
    chosen |= choose({"optimizer.learning_rate": _LORA_RATE})
  if chosen:
    _log.info("Chosen for this run: %s.", ", ".join(f"{key}={x}" for key, x in chosen.items()))
  return config
