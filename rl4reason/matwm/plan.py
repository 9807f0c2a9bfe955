"""How much memory MATWM takes on some devices, by compiling its real step for them."""

import contextlib
from collections.abc import Sequence
from typing import Any

from rl4reason.devices.memory_plan import added_bytes, memory_breakdown, verdict
from rl4reason.devices.mesh import bytes_per_device, make_mesh
from rl4reason.matwm.config import MatwmConfig, check
from rl4reason.matwm.envs import make_env
from rl4reason.matwm.learner import TeamLearner


def plan(config: MatwmConfig, devices: Sequence[Any]) -> dict[str, Any]:
  """Returns the memory that each device needs. The concurrent rows are the imagined rollouts."""
  check(config)
  mesh = make_mesh(config.mesh, devices)
  with contextlib.closing(make_env(config.env)) as env:
    team, learner = env.spec.size, TeamLearner(config, env, mesh, config.world.bin_limit)
  found = {
    "concurrent_rows": team * config.imagination.per_agent(team),
    "arrays": memory_breakdown(mesh, learner.abstract_state.trees()),
  }
  resident = bytes_per_device(learner.abstract_state.trees())
  return verdict(
    mesh,
    lambda: [{"bytes_per_device": resident + added_bytes(learner.compile_train_step())} | found],
  )
