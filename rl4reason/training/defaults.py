"""Fills in the config keys that nobody chose, so that they suit the method, reward and data."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from rl4reason.data.example import Example
from rl4reason.models.model import Model
from rl4reason.rewards.extraction import extract_answer
from rl4reason.rewards.instructions import instruction_for, with_answer_format
from rl4reason.rewards.protocol import hooks_of
from rl4reason.runtime import settings
from rl4reason.runtime.defaults import fill_from_stored, fill_unset, is_unset, value_of
from rl4reason.runtime.errors import UserError
from rl4reason.training.config import Config, method_defaults, stage_config, stage_configs
from rl4reason.training.datasets import Problems

# A run keeps the values that it began with, also where a later release would choose others.
FILLED_IN_KEYS = (
  "mini_batches",
  "sampling.temperature",
  "prompt.instruction",
  "data.max_trace_tokens",
)


def resolve_config(config: Config) -> Config:
  """Returns a checked copy of a config without stages, with the values that `train` would use.

  Some defaults depend on other keys or on the data, such as `mini_batches` and
  `prompt.instruction`. With `method="sft"`, the guide becomes one that proposes whole traces.
  """
  _, stages, _ = _single_stage(config)
  return dataclasses.replace(stages[""], reward=config.reward)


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
  instruction = instruction_for(config.reward, config.prompt, examples)
  if instruction and config.method == "sft" and not _any_states_its_answer(examples, config):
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
  final.max_new_tokens = int(final.max_new_tokens)
