"""Fills in the config keys that nobody chose, and finds those that have no effect on a run."""

import dataclasses
import fnmatch
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rl4reason.data.example import Example
from rl4reason.models.model import Model
from rl4reason.rewards.extraction import extract_answer
from rl4reason.rewards.instructions import instruction_for, with_answer_format
from rl4reason.rewards.protocol import hooks_of
from rl4reason.runtime import settings
from rl4reason.runtime.defaults import fill_from_stored, fill_unset, is_unset, value_of
from rl4reason.runtime.errors import UserError
from rl4reason.training.config import (
  Config,
  method_defaults,
  stage_config,
  stage_configs,
  stage_key,
  takes_one_update,
)
from rl4reason.training.datasets import Problems

# A run keeps the values that it began with, also where a later release would choose others.
FILLED_IN_KEYS = (
  "mini_batches",
  "sampling.temperature",
  "prompt.instruction",
  "data.max_trace_tokens",
)

# Held-out evaluation reads these from the base config, whatever the stages set.
_READ_BY_EVALUATION = (
  "prompt",
  "reward",
  "environment",
  "agent",
  "sampling",
  "data.max_prompt_tokens",
)
_ONLY_FOR_GRADIENTS = (
  *("objective.*", "optimizer.*", "samples_per_prompt", "mini_batches", "epochs"),
  "micro_batch_tokens",
)


def resolve_config(config: Config) -> Config:
  """Returns a checked copy of a config without stages, with the values that `train` would use.

  Some defaults depend on other keys or on the data, such as `mini_batches` and
  `prompt.instruction`. With `method="sft"`, the guide becomes one that proposes whole traces.
  """
  _, stages, _ = _single_stage(config)
  return dataclasses.replace(stages[""], reward=config.whole_reward)


def training_examples(config: Config, model: Model) -> list[Example]:
  """Returns the examples that `train` would draw from, for a config without stages.

  Held-out questions, overlong prompts and answers that the reward cannot grade are left out. Under
  a guide, traces are put in the reward's answer format, and wrong ones are dropped.
  """
  resolved, stages, problems = _single_stage(config)
  return problems.proven(resolved, stages).usable(resolved, stages, model).train[""]


def _single_stage(config: Config) -> tuple[Config, dict[str, Config], Problems]:
  if config.stages:
    raise UserError("This config has stages. Set stages=(), or run it with rl4reason.train.")
  problems = Problems.read(config, stage_configs(config))
  resolved = resolve(config, problems, {})
  return resolved, stage_configs(resolved), problems


def resolve(config: Config, problems: Problems, stored: Mapping[str, Any]) -> Config:
  """Returns a copy of `config` in which every key has the value that the run will use.

  Args:
    config: the user's config.
    problems: its examples.
    stored: the workdir's config.json, or nothing for a new run.
  """
  config, train = settings.copy_sections(config), problems.train
  if config.data.use_system_message:
    config.prompt.system = problems.system_message()
  resolved = settings.copy_sections(config)
  if stored:
    fill_from_stored(resolved, FILLED_IN_KEYS, stored)
    by_stage = {x["name"]: x["changes"] for x in stored["stages"] if isinstance(x, dict)}
  else:
    by_stage = {x.name: _chosen(stage_config(config, x), train[x.name]) for x in config.stages}
    # Every stage is evaluated under the base config's prompt, which must suit the last one.
    base = _chosen(config, list(train.values())[-1])
    fill_unset(resolved, base, base)

  resolved.stages = []
  for stage in config.stages:
    own = by_stage.get(stage.name, {})
    as_given, inherited = stage_config(config, stage), stage_config(resolved, stage)
    added = {
      key: own[key]
      for key in FILLED_IN_KEYS
      if key in own and is_unset(as_given, key) and own[key] != value_of(inherited, key)
    }
    resolved.stages.append(dataclasses.replace(stage, changes=stage.changes | added))
  _inherit_sampling_limits(resolved)
  return resolved


def _chosen(config: Config, examples: Sequence[Example]) -> dict[str, Any]:
  """Returns the values that suit `config`, for the keys that it leaves unset."""
  instruction = instruction_for(config.whole_reward, config.prompt, examples)
  if (
    instruction and config.algorithm.is_supervised and not _any_states_its_answer(examples, config)
  ):
    instruction = ""  # Asking for a format that no trace has would teach the model to ignore it.
  values = method_defaults(config) | {"prompt.instruction": instruction}
  return {key: value for key, value in values.items() if is_unset(config, key)}


def _any_states_its_answer(examples: Sequence[Example], config: Config) -> bool:
  form = hooks_of(config.reward).answer_format or ""
  solutions = (with_answer_format(x, config.reward).solution or "" for x in examples)
  return any(extract_answer(text, form) is not None for text in solutions)


def _inherit_sampling_limits(config: Config) -> None:
  """Lets the samples for pass@k end as those of training do, unless they were given limits."""
  final, training = config.evaluation.sampling, config.sampling
  final.stop = final.stop or training.stop
  limits = ("max_new_tokens", "max_turn_tokens", "max_observation_tokens")
  fill_unset(final, limits, {name: getattr(training, name) for name in limits})
  for name in ("max_concurrent", "call_seconds", "draft_tokens"):
    setattr(final, name, getattr(training, name))
  final.max_new_tokens = int(final.max_new_tokens)


def effective_settings(config: Config) -> list[dict[str, Any]]:
  """Returns each stage's dotted keys, without those that cannot change what it trains."""
  stages = []
  for stage in stage_configs(config).values():
    is_built_in = not (stage.objective.shaping or callable(stage.objective.loss))
    if is_built_in and takes_one_update(stage):
      stage.objective.loss = "clipped"  # With every ratio at 1, all losses have one gradient.
    described, idle = settings.flatten(settings.describe(stage)), ["stages", *_idle_keys(stage)]
    stages.append({k: x for k, x in described.items() if not _matches(k, idle)})
  base = settings.flatten(settings.describe(config))
  evaluated = ("reward*", "environment*", "agent*") if config.algorithm.is_supervised else ()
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
  objective, is_es = config.objective, not config.algorithm.has_gradient
  has_critic, one_update = objective.has_critic, takes_one_update(config)
  conditions = {
    "es.*": not is_es,
    "optimizer.* epochs micro_batch_tokens": is_es,
    "sampling.top_k sampling.top_p": config.algorithm.is_supervised
    or not config.sampling.temperature,
    "optimizer.decay_steps": config.optimizer.schedule == "constant",
    "model.scratch.*": config.model.path is not None,
    "model.lora_alpha": not config.model.lora_rank,
    # With one update a step, every ratio is exactly 1.
    "objective.clip_*": one_update
    or objective.loss not in ("clipped", "sequence_clipped", "cispo"),
    "objective.dual_clip": one_update or objective.loss != "clipped",
    "objective.k": objective.advantage != "pass_at_k",
    "objective.kl_estimator": not objective.kl,
    "objective.mismatch_cap": objective.mismatch == "ignore",
    "objective.discount objective.gae_lambda objective.value_*": not has_critic,
  }
  return [key for keys, is_idle in conditions.items() if is_idle for key in keys.split()]


def _matches(key: str, patterns: Iterable[str]) -> bool:
  return any(fnmatch.fnmatchcase(key, pattern) for pattern in patterns)


def _is_within(key: str, sections: Iterable[str]) -> bool:
  return any(f"{key}.".startswith(f"{section}.") for section in sections)
