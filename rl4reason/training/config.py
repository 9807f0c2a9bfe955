"""The settings of a language-model experiment."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import field
from typing import Annotated, Any, Literal

from rl4reason.collecting.guide import Guide, is_plain, reacts_to_rewards
from rl4reason.data.example import Example
from rl4reason.devices.mesh import MeshConfig
from rl4reason.learner.objectives import Objective
from rl4reason.learner.optimizer import OptimizerConfig
from rl4reason.methods import METHODS, guide_named
from rl4reason.methods.evolution.rule import EvolutionConfig
from rl4reason.methods.step import Method, StepFn
from rl4reason.models.config import ModelConfig
from rl4reason.rewards.answers import CorrectAnswer
from rl4reason.rewards.environment import with_environment_reward
from rl4reason.rewards.protocol import AnyReward, parts_of
from rl4reason.rewards.self_check import Checked
from rl4reason.rollouts.config import SPEED_KEYS, PromptConfig, SamplingConfig, evaluation_sampling
from rl4reason.runtime import settings
from rl4reason.runtime.defaults import auto, fill_unset, value_of
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.settings import Count, Natural, Parser, Positive, Seed
from rl4reason.sampling.agents import Agent, AgentFn, Counterpart, counterpart_of
from rl4reason.sampling.environments import AnyEnvironment, check_tools_are_apart
from rl4reason.tasks.sources import Source
from rl4reason.training.named_rewards import reward_named
from rl4reason.workdirs.metric_writer import BoardConfig

# Keys that leave the trained weights as they are, and so may change when a run resumes.
RESUMABLE_KEYS = (
  *(
    "steps",
    "max_generated_tokens",
    "checkpoint_every",
    "keep_every",
    "mesh.*",
    "micro_batch_tokens",
  ),
  *("logging.*", "model.remat", "evaluation.every", *(f"sampling.{x}" for x in SPEED_KEYS)),
  *(
    "evaluation.k",
    "evaluation.k_every",
    "evaluation.sampling.*",
    "allow_edits",
    "data.check_reward",
  ),
)
Editable = Literal[
  "reward", "guide", "environment", "agent", "weights", "evaluation.reward",
  "objective.advantage", "objective.loss", "optimizer.transform", "prompt.tools", "method",
]  # fmt: skip
_UPDATES_FOR_CLIPPING = 4  # As in GSPO's paper.
_NEED_UPDATES = {"sequence_clipped": "GSPO", "cispo": "CISPO"}
_FIXED_ACROSS_STAGES = (
  *("steps", "max_generated_tokens", "seed", "stages"),
  *("model", "mesh", "data.eval", "evaluation"),
)


@dataclasses.dataclass(slots=True)
class DataConfig:
  """Where the examples come from, and which are too long to use."""

  train: Source | None = None
  eval: Source | None = None
  max_prompt_tokens: Count = 1024  # Longer prompts are left out and counted, never cut.
  max_trace_tokens: Count | None = None  # A longer trace counts as none. None allows the context.
  use_system_message: bool = False  # Take prompt.system from the rows of `train`.
  transform: Callable[[Example], Example] | None = None  # Rewrites each example of `train`.
  check_reward: Checked = "built_in"  # Which rewards must prove themselves on a sample of the rows.


@dataclasses.dataclass(slots=True)
class EvaluationConfig:
  """When and how a run is evaluated on its held-out examples."""

  every: Natural = 100  # 0 evaluates only before and after training.
  problems: Count | None = None  # How many of `data.eval` to use. None is all.
  lenient_baseline: bool = False  # Also grade the untrained model leniently, with 4x the tokens.
  k: Natural = 0  # After training, sample this many responses to each problem, for pass@k.
  k_every: Natural = 0  # Steps between measurements of pass@k during training; 0 takes none.
  sampling: SamplingConfig = field(default_factory=evaluation_sampling)
  # Grades the held-out responses. None is the config's `reward`.
  reward: Annotated[AnyReward | None, Parser(reward_named)] = None


@dataclasses.dataclass(slots=True)
class LoggingConfig(BoardConfig):
  """What a run logs besides its metrics file."""

  samples_every: Natural = 10  # Steps between sample completions; 0 shows none.
  rollouts_every: Natural = 1  # Steps between those whose rollouts are stored; 0 stores none.
  rollouts_megabytes: Positive = 500.0  # Past this size on disk, the stored steps are thinned.
  pictures: bool = True  # Whether to draw the learning curve, which takes matplotlib.


@dataclasses.dataclass(slots=True)
class Stage:
  """Part of a recipe: up to `steps` steps, with dotted config keys changed."""

  name: str
  changes: dict[str, Any] = field(default_factory=dict)
  steps: Count | None = None  # The config's own `steps` caps this.


@dataclasses.dataclass(slots=True)
class Config:
  """A language-model experiment, as `train` runs it. docs/guides/config.md explains each key."""

  steps: Natural = 100
  max_generated_tokens: Count | None = None  # The run also ends after sampling this many.
  until_loss: Positive | None = None  # SFT ends early once its recent mean loss is below this.
  seed: Seed = 0
  checkpoint_every: Count = 50
  keep_every: Natural = 0  # Steps between checkpoints that are never deleted; 0 keeps none.
  prompts_per_step: Count = 8  # Over all devices.
  samples_per_prompt: Count = 8
  mini_batches: Count = auto(1)  # Updates that a step is split into; see `method_defaults`.
  epochs: Count = 1  # Passes over those updates.
  max_staleness: Natural = 0  # How many updates a response may span. 0 is on-policy.
  # Tokens in one pass on a data shard, which affects memory and speed only; see `sizing`.
  micro_batch_tokens: Count = auto(2048)
  method: Literal["rl", "sft", "es"] | StepFn = "rl"
  reward: Annotated[AnyReward, Parser(reward_named)] = field(default_factory=CorrectAnswer)
  guide: Annotated[Guide, Parser(guide_named)] = field(default_factory=Guide)
  environment: AnyEnvironment | None = None  # Answers the model's turns.
  agent: AgentFn | None = None  # Plays each rollout through OpenAI's client.
  stages: Sequence[Stage] = ()
  model: ModelConfig = field(default_factory=ModelConfig)
  data: DataConfig = field(default_factory=DataConfig)
  prompt: PromptConfig = field(default_factory=PromptConfig)
  sampling: SamplingConfig = field(default_factory=SamplingConfig)
  objective: Objective = field(default_factory=Objective)
  optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
  es: EvolutionConfig = field(default_factory=EvolutionConfig)
  evaluation: EvaluationConfig = field(default_factory=EvaluationConfig)
  logging: LoggingConfig = field(default_factory=LoggingConfig)
  mesh: MeshConfig = field(default_factory=MeshConfig)
  # The inputs that may have changed since the run began. config.json records each change.
  allow_edits: Sequence[Editable] = ()

  @property
  def algorithm(self) -> Method:
    """The step function that `method` names or is, with what the harness must know of it."""
    return METHODS[self.method] if isinstance(self.method, str) else Method(self.method)

  @property
  def has_turns(self) -> bool:
    """Whether an environment, an agent or tools may answer the model."""
    return self.counterpart is not None or bool(self.prompt.tools)

  @property
  def counterpart(self) -> Counterpart | None:
    """The environment or the agent, if there is one."""
    return counterpart_of(self.environment, self.agent)

  @property
  def whole_reward(self) -> AnyReward:
    """The reward, together with any that the environment gives itself."""
    return with_environment_reward(self.reward, self.environment)

  @property
  def held_out_reward(self) -> AnyReward:
    """The reward that grades the held-out responses."""
    return self.whole_reward if self.evaluation.reward is None else self.evaluation.reward

  def override_part(self, key: str, value: Any) -> bool:
    """Sets `stages.NAME.KEY` for `settings.override`, and returns whether `key` had that form."""
    if not key.startswith("stages."):
      return False
    stage, inner = stage_key(self, key)
    probe = _with_changes(self, stage)
    settings.override(probe, {inner: value})
    if inner == "steps":
      changed = dataclasses.replace(stage, steps=probe.steps)
    else:
      others = {k: x for k, x in stage.changes.items() if not k.startswith(f"{inner}.")}
      changed = dataclasses.replace(stage, changes=others | {inner: value_of(probe, inner)})
    self.stages = [changed if other is stage else other for other in self.stages]
    return True


def stage_key(config: Config, key: str) -> tuple[Stage, str]:
  """Splits `stages.NAME.KEY` into the stage and its KEY. In NAME, - and _ count as the same."""
  for stage in sorted(config.stages, key=lambda stage: -len(stage.name)):
    prefix = f"stages.{stage.name}."
    if key.replace("-", "_").startswith(prefix.replace("-", "_")):
      return stage, key[len(prefix) :]
  names = ", ".join(stage.name for stage in config.stages)
  known = f"Write stages.NAME.KEY, where NAME is one of: {names}." if names else "It has no stages."
  raise UserError(f"The config has no key '{key}'. {known}")


def stage_configs(config: Config) -> dict[str, Config]:
  """Returns each stage's whole, checked config by name. A plain run is one stage, named ""."""
  settings.check(config)
  stages = {}
  for stage in config.stages or [Stage("")]:
    settings.check(stage, f"stages.{stage.name}.")
    if stage.name in stages or (config.stages and not stage.name):
      raise UserError(f"Stages need distinct, non-empty names; '{stage.name}' is not one.")
    for key in stage.changes:
      if any(f"{key}.".startswith(f"{fixed}.") for fixed in _FIXED_ACROSS_STAGES) or key == "data":
        raise UserError(f"Stage '{stage.name}' cannot change {key}: all stages share it.")
    changed = stage_config(config, stage)
    defaults = method_defaults(changed)
    fill_unset(changed, defaults, defaults)
    stages[stage.name] = changed = changed.algorithm.settle(changed)
    _check_together(changed)
  if config.evaluation.lenient_baseline and config.has_turns:
    raise UserError(
      "evaluation.lenient_baseline is for one turn, without an environment, an agent or tools."
    )
  for name in ("k", "reward"):
    if getattr(config.evaluation, name) and config.data.eval is None:
      raise UserError(f"evaluation.{name} needs data.eval.")
  if config.evaluation.k_every and not config.evaluation.k:
    raise UserError("evaluation.k_every needs evaluation.k, the samples of each problem.")
  if not parts_of(config.held_out_reward):
    raise UserError("evaluation.reward is an empty list. Give at least one reward, or None.")
  return stages


def stage_config(config: Config, stage: Stage) -> Config:
  """Returns a checked copy of `config` with one stage's changes."""
  changed = _with_changes(config, stage)
  changed.steps = min(config.steps, stage.steps or config.steps)
  settings.check(changed)
  changed.reward = changed.whole_reward
  return changed


def _with_changes(config: Config, stage: Stage) -> Config:
  changed = settings.copy_sections(config)
  settings.override(changed, {key: settings.copy_sections(x) for key, x in stage.changes.items()})
  return changed


def method_defaults(config: Config) -> dict[str, Any]:
  """Returns, by dotted key, the defaults that depend on the method and the objective.

  In a step's first update every ratio is 1, so GSPO's sequence ratio, CISPO's weight and DAPO's
  higher clip act only if more updates follow. ES compares members, so sampling noise would only
  blur its fitness.
  """
  objective, prompts = config.objective, config.prompts_per_step
  is_asymmetric = objective.loss == "clipped" and objective.clip_low != objective.clip_high
  is_rl = config.algorithm.has_gradient and not config.algorithm.is_supervised
  needs_updates = is_rl and (objective.loss in list(_NEED_UPDATES) or is_asymmetric)
  divisors = [n for n in range(2, prompts + 1) if prompts % n == 0] or [1]
  several = min(divisors, key=lambda n: abs(n - _UPDATES_FOR_CLIPPING))
  return {
    "mini_batches": several if needs_updates and config.epochs == 1 else 1,
    "sampling.temperature": 1.0 if config.algorithm.has_gradient else 0.0,
  }


def takes_one_update(config: Config) -> bool:
  """Returns whether every ratio is surely 1. A user's step function may update as it likes."""
  is_built_in = isinstance(config.method, str)
  return is_built_in and config.mini_batches * config.epochs == 1 and not config.max_staleness


def check_differs_from_grpo(config: Config) -> None:
  """Refuses to begin a run under another method's name that would take exactly GRPO's steps."""
  loss = config.objective.loss
  if isinstance(loss, str) and loss in _NEED_UPDATES and takes_one_update(config):
    raise UserError(
      f"With one update a step, {_NEED_UPDATES[loss]}'s ratio is always 1, so it is plain GRPO. "
      "Set mini_batches or epochs above 1."
    )


def _check_together(config: Config) -> None:
  """Refuses values that are each valid but make no sense together."""
  objective = config.objective
  if config.data.train is None:
    raise UserError("data.train is not set. Pass --config.data.train=FILE.")
  if not parts_of(config.reward):
    raise UserError("reward is an empty list. Give at least one.")
  for number, reward in enumerate(parts_of(config.reward)):
    if isinstance(config.reward, list | tuple) and type(reward).__module__.startswith("rl4reason."):
      settings.check(reward, f"reward.{number}.")
  config.model.check()
  config.prompt.check()
  check_tools_are_apart(config.prompt.tools, config.environment)
  if isinstance(config.counterpart, Agent) and (config.prompt.tools or not is_plain(config.guide)):
    raise UserError("An agent writes its own requests, so it takes no prompt.tools and no guide.")
  config.logging.check()
  config.guide.check(config)
  config.guide.check_sampling(objective, config.samples_per_prompt, config.environment)
  objective.check_sampling(config.samples_per_prompt, config.sampling.max_new_tokens)
  if config.sampling.temperature == 0 and config.algorithm.has_gradient:
    raise UserError("sampling.temperature must be above 0: greedy samples would all be the same.")
  if config.prompts_per_step % config.mini_batches:
    raise UserError(
      f"mini_batches={config.mini_batches} must divide prompts_per_step={config.prompts_per_step}."
    )
  if objective.is_on_policy_only and config.mini_batches * config.epochs > 1:
    raise UserError(
      "objective.loss=reinforce has no importance ratio, so it allows one update per rollout. "
      "Set mini_batches and epochs to 1, or objective.loss=clipped."
    )
  if config.until_loss and not config.algorithm.is_supervised:
    raise UserError(
      "until_loss needs method=sft, since RL's loss does not fall as the model learns. In a "
      "recipe, set it for one stage, as in stages.NAME.until_loss."
    )
  if config.max_staleness:
    _check_can_be_stale(config)
  if config.algorithm.has_gradient:
    objective.check()
    config.optimizer.check("optimizer", config.steps)


def _check_can_be_stale(config: Config) -> None:
  reasons = {
    "evolution strategies compare members that last one step": not config.algorithm.has_gradient,
    "a checkpoint cannot hold an open tool call, environment or agent": config.has_turns,
    "this guide must see a step's rewards before it goes on": reacts_to_rewards(config.guide),
    "dynamic sampling draws again within a step": config.objective.sampling_rounds > 1,
    "objective.loss=reinforce has no importance ratio": config.objective.is_on_policy_only,
  }
  if reason := next((reason for reason, holds in reasons.items() if holds), None):
    raise UserError(f"max_staleness must be 0 here, since {reason}.")
