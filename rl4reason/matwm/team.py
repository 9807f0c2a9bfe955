"""A trained team, which plays and imagines outside a run."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from rl4reason.devices.compiling import Compiled
from rl4reason.devices.mesh import MeshConfig, Tree, make_mesh
from rl4reason.matwm.agents import Agents, Chooser
from rl4reason.matwm.config import MatwmConfig
from rl4reason.matwm.envs.interface import Spec
from rl4reason.runtime import settings
from rl4reason.runtime.errors import UserError, abridge
from rl4reason.runtime.files import PathLike
from rl4reason.workdirs.checkpoints import Checkpoints, Which
from rl4reason.workdirs.workdir import Workdir

KIND = "matwm"
_USED_IN_PLAY = ("world.", "imagination.", "actor_critic.", "replay.window", "env.reward_scale")


@dataclasses.dataclass(frozen=True)
class ImaginedFuture:
  """What each agent expects of the next T steps, by its name. Every agent imagines on its own.

  Attributes:
    actions: the agent's own actions, [T].
    rewards: the reward that it expects for each of them, [T], in the environment's units.
    observations: what it expects to see after each, [T, features] or [T, side, side, colours].
    continues: the chance that the episode goes on after each, [T].
    teammate_actions: by teammate, the action that it thinks likeliest at each step, [T]. It is
      empty for a team without the teammate predictor.
  """

  actions: dict[str, np.ndarray]
  rewards: dict[str, np.ndarray]
  observations: dict[str, np.ndarray]
  continues: dict[str, np.ndarray]
  teammate_actions: dict[str, dict[str, np.ndarray]]


class Team:
  """Agents that each remember their own last steps. Call `reset` before each episode."""

  def __init__(self, networks: Agents, weights: Tree, greedy: bool, seed: int) -> None:
    self.networks, self.weights, self._spec = networks, weights, networks.spec
    self._choose, self._first = Chooser(networks), True
    self._imagine = Compiled(networks.imagine, static_argnums=(5, 6))
    self._greedy, self._key = greedy, jax.random.key(seed)

  @property
  def agents(self) -> tuple[str, ...]:
    """The agents' names."""
    return self._spec.agents

  def reset(self) -> None:
    """Makes the agents forget the episode."""
    self._first = True

  def act(
    self, observations: Mapping[str, Any], legal: Mapping[str, Any] | None = None
  ) -> dict[str, int]:
    """Returns an action for each agent in `observations`, which are as the environment gives them.

    `legal` may give an agent a mask over its actions. Leave out an agent that is gone.
    """
    view, key = self._view(observations, legal), None
    if not self._greedy:
      self._key, key = jax.random.split(self._key)
    actions = self._choose(self.weights, self._first, *view, key)
    self._first = False
    chosen = zip(self.agents, np.asarray(actions).tolist(), strict=True)
    return {agent: action for agent, action in chosen if agent in observations}

  def imagine(
    self,
    observations: Mapping[str, Any],
    steps: int,
    legal: Mapping[str, Any] | None = None,
    *,
    seed: int = 0,
  ) -> ImaginedFuture:
    """Rolls the team's policy forward inside its world model, without changing what it remembers.

    Args:
      observations: what the agents see now, as for the next call of `act`.
      steps: how many steps to imagine.
      legal: any masks over the agents' first actions.
      seed: chooses among the futures that the world model finds possible.
    """
    config, spec = self.networks.config, self._spec
    most = config.replay.window - config.imagination.context - 1
    if not isinstance(steps, int | np.integer) or not 1 <= steps <= most:
      raise UserError(
        f"steps must be from 1 to {most}, not {steps!r}: the world model was trained on histories "
        f"of replay.window={config.replay.window} steps."
      )
    start = self._choose.past, self._first, *self._view(observations, legal)
    found = jax.device_get(
      self._imagine(self.weights, *start, int(steps), self._greedy, jax.random.key(seed))
    )
    found["rewards"] = found["rewards"] / config.env.reward_scale
    found["observations"] = found["observations"].reshape(steps, spec.size, *spec.observation)
    present = {agent: n for n, agent in enumerate(self.agents) if agent in observations}
    guesses, teammates = found.pop("teammate_actions"), {}
    for agent, n in present.items() if guesses is not None else ():
      others = [x for x in self.agents if x != agent]
      teammates[agent] = dict(zip(others, guesses[:, n].T, strict=True))
    by_agent = {name: {agent: x[:, n] for agent, n in present.items()} for name, x in found.items()}
    return ImaginedFuture(**by_agent, teammate_actions=teammates)

  def _view(
    self, observations: Mapping[str, Any], legal: Mapping[str, Any] | None
  ) -> tuple[np.ndarray, np.ndarray]:
    if not isinstance(observations, Mapping) or not observations.keys() & {*self.agents}:
      raise UserError(f"A team needs observations by the agents' names: {abridge(self.agents)}.")
    return self._spec.stack(observations, legal or {})


def load_team(
  workdir: PathLike, *, greedy: bool = True, seed: int = 0, checkpoint: Which = "latest"
) -> Team:
  """Loads the team of a MATWM run. Its environment need not be installed.

  Args:
    workdir: the run's folder.
    greedy: whether each agent takes its likeliest action, rather than sampling one.
    seed: the seed of that sampling.
    checkpoint: "latest", or the step of a checkpoint that was kept.
  """
  folder, config = Workdir(workdir), MatwmConfig()
  stored = settings.flatten(folder.read_config(KIND))
  settings.override(
    config,
    {k: x for k, x in stored.items() if k.startswith(_USED_IN_PLAY) and not k.endswith(".class")},
  )
  checkpoints = Checkpoints(folder.checkpoints)
  step = checkpoints.find(checkpoint)
  host = checkpoints.load_host(step)
  config.world.bin_limit = host.get("bin_limit", config.world.bin_limit)
  agents = Agents(config, Spec.from_json(host["spec"]))
  like = agents.abstract_weights(make_mesh(MeshConfig(fsdp=1), jax.local_devices()[:1]))
  return Team(agents, checkpoints.load(step, {"weights": like})["weights"], greedy, seed)
