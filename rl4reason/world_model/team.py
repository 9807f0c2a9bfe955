"""A trained team, for playing outside a run."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from rl4reason.runtime import settings
from rl4reason.runtime.checkpoints import Checkpoints
from rl4reason.runtime.errors import UserError, abridge
from rl4reason.runtime.files import PathLike
from rl4reason.runtime.mesh import MeshConfig, Tree, make_mesh
from rl4reason.runtime.workdir import Workdir
from rl4reason.world_model.agents import Agents, Chooser
from rl4reason.world_model.config import MatwmConfig
from rl4reason.world_model.envs.interface import Spec

KIND = "matwm"
_NETWORKS = ("world.", "imagination.", "actor_critic.")


class Team:
  """Agents that each remember their own last steps. Call `reset` before each episode."""

  def __init__(self, agents: Agents, weights: Tree, greedy: bool, seed: int) -> None:
    self._spec, self._weights = agents.spec, weights
    self._choose, self._first = Chooser(agents), True
    self._key = None if greedy else jax.random.key(seed)

  @property
  def agents(self) -> tuple[str, ...]:
    return self._spec.agents

  def reset(self) -> None:
    self._first = True

  def act(
    self, observations: Mapping[str, Any], legal: Mapping[str, Any] | None = None
  ) -> dict[str, int]:
    """An action for each agent in `observations`, which are as the environment gives them.

    `legal` may give an agent a mask over its actions. Leave out an agent that is gone.
    """
    if not isinstance(observations, Mapping) or not observations.keys() & {*self.agents}:
      raise UserError(f"act needs observations by the agents' names: {abridge(self.agents)}.")
    key = None
    if self._key is not None:
      self._key, key = jax.random.split(self._key)
    view = self._spec.stack(observations, legal or {})
    actions = self._choose(self._weights, self._first, *view, key)
    self._first = False
    chosen = zip(self.agents, np.asarray(actions).tolist(), strict=True)
    return {agent: action for agent, action in chosen if agent in observations}


def load_team(workdir: PathLike, *, greedy: bool = True, seed: int = 0) -> Team:
  """The team of a MATWM run's latest checkpoint. Its environment need not be installed."""
  folder, config = Workdir(workdir), MatwmConfig()
  stored = settings.flatten(folder.read_config(KIND))
  settings.override(
    config,
    {k: x for k, x in stored.items() if k.startswith(_NETWORKS) and not k.endswith(".class")},
  )
  checkpoints = Checkpoints(folder.checkpoints)
  step = checkpoints.find("latest")
  spec: dict[str, Any] = checkpoints.load_host(step)["spec"]
  spec = {name: tuple(x) if isinstance(x, list) else x for name, x in spec.items()}
  agents = Agents(config, Spec(**spec))
  like = agents.abstract_weights(make_mesh(MeshConfig(fsdp=1), jax.local_devices()[:1]))
  return Team(agents, checkpoints.load(step, {"weights": like})["weights"], greedy, seed)
