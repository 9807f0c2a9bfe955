"""The settings of a MATWM experiment. The defaults are the paper's, and else those of STORM."""

import dataclasses
from collections.abc import Callable
from dataclasses import field
from typing import Annotated, Any, Literal

from rl4reason.devices.mesh import MeshConfig
from rl4reason.learner.optimizer import OptimizerConfig
from rl4reason.runtime import settings
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.settings import (
  Count,
  Decay,
  Natural,
  NonNegative,
  Positive,
  Probability,
  Rule,
  Seed,
  Several,
  Share,
)
from rl4reason.workdirs.metric_writer import BoardConfig

# Keys that leave the trained weights as they are, and so may change when a run resumes.
RESUMABLE_KEYS = ("steps", "checkpoint_every", "keep_every", "mesh.*", "logging.*", "evaluation.*")

_ImageSize = Annotated[int, Rule("a multiple of 16 up to 256", lambda n: n in range(16, 257, 16))]


@dataclasses.dataclass(slots=True)
class EnvConfig:
  """Which environment the team plays."""

  # "FAMILY:NAME", or a function that makes a PettingZoo parallel environment.
  name: str | Callable[..., Any] = "smax:3m"
  options: dict[str, Any] = field(default_factory=dict)  # For the environment's constructor.
  image_size: _ImageSize = 64  # Pixels are scaled to a square of this side.
  reward_scale: Positive = 1.0  # For learning only. Returns are reported unscaled.


@dataclasses.dataclass(slots=True)
class WorldConfig:
  """The sizes, losses and optimiser of the world model."""

  latents: Count = 32
  classes: Several = 32
  width: Count = 512
  layers: Count = 2
  heads: Count = 8
  coder_layers: Count = 3  # Of the encoder and the decoder of vectors.
  channels: Count = 32  # Of the first convolution. Each of the next three doubles it.
  head_layers: Count = 2  # Of the reward and continuation heads.
  teammate_width: Count = 512
  teammate_layers: Count = 2
  bins: Several = 255  # Of rewards and values,
  bin_limit: Positive = 20.0  # evenly from minus to plus this, in symlog space.
  teammate_predictor: bool = True
  action_scaling: bool = True
  reconstruction_weight: Positive = 1.0
  standardise: bool = False
  pixel_loss: Literal["squared", "weighted_cross_entropy"] = "squared"
  latent_entropy: NonNegative = 0.0  # The weight of a bonus for the posterior's entropy.
  optimizer: OptimizerConfig = field(
    default_factory=lambda: OptimizerConfig(3e-5, max_grad_norm=1000.0)
  )


@dataclasses.dataclass(slots=True)
class ReplayConfig:
  """The replay's size, and the batches that train the world model."""

  capacity: Count = 50_000  # In steps of the whole team.
  decay: Share = 0.9998  # A window's weight is this to the power of its age. 1 is uniform replay.
  batch: Count = 16
  window: Several = 64


@dataclasses.dataclass(slots=True)
class ImaginationConfig:
  """The imagined rollouts that train the agents."""

  batch: Count = 512  # Over all agents.
  context: Count = 8
  horizon: Count = 16

  def per_agent(self, agents: int) -> int:
    """Returns each agent's rows: a multiple of 8, so that they split over up to 8 shards."""
    return 8 * -(-self.batch // (8 * agents))


@dataclasses.dataclass(slots=True)
class ActorCriticConfig:
  """The sizes, losses and optimiser of the actors and the critics."""

  width: Count = 512
  layers: Count = 2
  shared: bool = False  # One actor and one critic, which are told whose turn it is.
  critic: Literal["two_hot", "squared"] = "two_hot"
  discount: Probability = 0.985
  return_lambda: Probability = 0.95
  entropy: NonNegative = 3e-4
  anneal_entropy: bool = False  # Whether that bonus follows the learning rate's schedule.
  slow_decay: Decay = 0.98  # Of the critic's moving average.
  scale_by: Literal["returns", "advantages"] = "returns"  # Their spread divides the advantages.
  scale_decay: Decay = 0.99  # Of that spread. 0 takes each batch's own.
  optimizer: OptimizerConfig = field(
    default_factory=lambda: OptimizerConfig(3e-4, eps=1e-5, max_grad_norm=100.0)
  )


@dataclasses.dataclass(slots=True)
class PlayConfig:
  """When the team is evaluated, and on how many episodes."""

  every: Natural = 10  # 0 evaluates only after training.
  episodes: Count = 50
  final_episodes: Count = 200
  greedy: bool = True


@dataclasses.dataclass(slots=True)
class OutputConfig(BoardConfig):
  """The dashboards that a run writes to, and whether it draws pictures."""

  pictures: bool = True


@dataclasses.dataclass(slots=True)
class MatwmConfig:
  """A MATWM experiment, as `train` runs it. docs/methods/matwm.md explains each key."""

  steps: Natural = 98
  seed: Seed = 0
  checkpoint_every: Count = 10
  keep_every: Natural = 0  # Steps between checkpoints that are never deleted; 0 keeps none.
  random_env_steps: Count = 1000  # Played before the first step.
  env_steps_per_step: Count = 500
  env_steps_per_update: Count = 1
  env: EnvConfig = field(default_factory=EnvConfig)
  world: WorldConfig = field(default_factory=WorldConfig)
  replay: ReplayConfig = field(default_factory=ReplayConfig)
  imagination: ImaginationConfig = field(default_factory=ImaginationConfig)
  actor_critic: ActorCriticConfig = field(default_factory=ActorCriticConfig)
  evaluation: PlayConfig = field(default_factory=PlayConfig)
  logging: OutputConfig = field(default_factory=OutputConfig)
  mesh: MeshConfig = field(default_factory=MeshConfig)


def check(config: MatwmConfig) -> None:
  """Refuses whatever can be seen to be wrong without the environment."""
  settings.check(config)
  config.logging.check()
  world, window, imagination = config.world, config.replay.window, config.imagination
  if world.optimizer.transform or config.actor_critic.optimizer.transform:
    raise UserError("MATWM trains with AdamW, so it takes no optimizer.transform.")
  world.optimizer.check("world.optimizer", config.steps)
  config.actor_critic.optimizer.check("actor_critic.optimizer", config.steps)
  for name in ("width", "teammate_width"):
    if getattr(world, name) % (2 * world.heads):
      raise UserError(f"world.{name} must be a multiple of twice world.heads={world.heads}.")
  if config.env_steps_per_step % config.env_steps_per_update:
    raise UserError(
      f"env_steps_per_update={config.env_steps_per_update} must divide "
      f"env_steps_per_step={config.env_steps_per_step}."
    )
  if imagination.context + imagination.horizon >= window:
    raise UserError(
      f"imagination.context + imagination.horizon must be below replay.window={window}, "
      "the longest history that the world model is trained on."
    )
  if config.random_env_steps > config.replay.capacity:
    raise UserError("random_env_steps cannot exceed replay.capacity.")


def check_for_team(config: MatwmConfig, agents: int) -> None:
  """Refuses a config whose random play cannot fill the first batch for this many agents."""
  windows = -(-config.replay.batch // agents)
  if config.random_env_steps < (needed := (windows + 1) * config.replay.window):
    raise UserError(
      f"The first batch needs {windows} windows of {config.replay.window} steps from each agent, "
      f"with none overlapping. Raise random_env_steps to {needed}, or lower replay.batch."
    )
