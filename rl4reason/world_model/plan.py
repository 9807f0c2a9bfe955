"""How much memory MATWM takes on some devices, by compiling its real step for them."""

import contextlib
from collections.abc import Sequence
from typing import Any

from rl4reason.runtime.memory_plan import added_bytes, memory_breakdown, verdict
from rl4reason.runtime.mesh import bytes_per_device, make_mesh
from rl4reason.world_model.agents import Agents
from rl4reason.world_model.config import MatwmConfig, check, check_for_team
from rl4reason.world_model.envs import make_env
from rl4reason.world_model.games import EnvRunner
from rl4reason.world_model.learner import Learner


def plan(config: MatwmConfig, devices: Sequence[Any]) -> dict[str, Any]:
  """The concurrent rows are the imagined rollouts."""
  check(config)
  mesh = make_mesh(config.mesh, devices)
  with contextlib.closing(make_env(config.env)) as env:
    check_for_team(config, team := env.spec.size)
    learner = Learner(Agents(config, env.spec), EnvRunner(env), mesh)
  found = {
    "concurrent_rows": team * config.imagination.per_agent(team),
    "arrays": memory_breakdown(mesh, learner.state),
  }
  resident = bytes_per_device(learner.state)
  return verdict(
    mesh, lambda: [{"bytes_per_device": resident + added_bytes(learner.compile())} | found]
  )
