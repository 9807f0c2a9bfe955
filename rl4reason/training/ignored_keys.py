"""Finds the config keys that have no effect on a run, so that none passes for an ablation."""

import fnmatch
from collections.abc import Iterable
from typing import Any

from rl4reason.runtime import settings
from rl4reason.runtime.errors import UserError
from rl4reason.training.config import Config, stage_configs, stage_key

# Held-out evaluation reads these from the base config, whatever the stages set.
_READ_BY_EVALUATION = ("prompt", "reward", "environment", "sampling", "data.max_prompt_tokens")
_ONLY_FOR_GRADIENTS = (
  *("objective.*", "optimizer.*", "samples_per_prompt", "mini_batches", "epochs"),
  "micro_batch_tokens",
)


def effective_settings(config: Config) -> list[dict[str, Any]]:
  """Returns each stage's dotted keys, without those that cannot change what it trains."""
  stages = []
  for stage in stage_configs(config).values():
    is_built_in = not (stage.objective.shaping or callable(stage.objective.loss))
    if is_built_in and stage.mini_batches * stage.epochs == 1:
      stage.objective.loss = "clipped"  # With every ratio at 1, all losses have one gradient.
    described, idle = settings.flatten(settings.describe(stage)), ["stages", *_idle_keys(stage)]
    stages.append({k: x for k, x in described.items() if not _matches(k, idle)})
  base = settings.flatten(settings.describe(config))
  evaluated = ("reward*", "environment*") if config.method == "sft" else ()
  return [*stages, {key: x for key, x in base.items() if _matches(key, evaluated)}]


def check_not_overridden(config: Config, keys: Iterable[str]) -> None:
  """Refuses a key that was set from outside the config file, and that every stage sets again."""
  for key in keys:
    if key.startswith("stages."):
      stage, inner = stage_key(config, key)
      if inner == "steps" and (stage.steps or 0) > config.steps:
        raise UserError(
          f"{key}={stage.steps} would be capped by steps={config.steps}. Raise steps as well."
        )
    elif not config.stages or _is_within(key, _READ_BY_EVALUATION):
      continue
    elif all(_is_within(key, stage.changes) for stage in config.stages):
      names = ", ".join(stage.name for stage in config.stages)
      raise UserError(
        f"Setting {key} would change nothing: every stage ({names}) sets it again. "
        f"Set it for a stage, as in stages.{config.stages[-1].name}.{key}."
      )


def ignored_by_es(config: Config) -> list[str]:
  """Returns the keys that `config` sets, and that evolution strategies have no use for."""
  chosen = settings.flatten(settings.without_defaults(settings.describe(config)))
  return [
    key for key in chosen if _matches(key, _ONLY_FOR_GRADIENTS) and not key.endswith(".class")
  ]


def _idle_keys(config: Config) -> list[str]:
  objective, is_es = config.objective, config.method == "es"
  has_critic, one_update = objective.has_critic, config.mini_batches * config.epochs == 1
  conditions = {
    "es.*": not is_es,
    "optimizer.* epochs micro_batch_tokens": is_es,
    "sampling.top_k sampling.top_p": config.method == "sft" or not config.sampling.temperature,
    "optimizer.decay_steps": config.optimizer.schedule == "constant",
    "model.scratch.*": config.model.path is not None,
    "model.lora_alpha": not config.model.lora_rank,
    # With one update a step, every ratio is exactly 1.
    "objective.clip_*": one_update
    or objective.loss not in ("clipped", "sequence_clipped", "cispo"),
    "objective.dual_clip": one_update or objective.loss != "clipped",
    "objective.kl_estimator": not objective.kl,
    "objective.mismatch_cap": objective.mismatch == "ignore",
    "objective.discount objective.gae_lambda objective.value_*": not has_critic,
  }
  return [key for keys, is_idle in conditions.items() if is_idle for key in keys.split()]


def _matches(key: str, patterns: Iterable[str]) -> bool:
  return any(fnmatch.fnmatchcase(key, pattern) for pattern in patterns)


def _is_within(key: str, sections: Iterable[str]) -> bool:
  return any(f"{key}.".startswith(f"{section}.") for section in sections)
