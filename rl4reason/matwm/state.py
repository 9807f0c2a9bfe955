"""Everything that changes while a team trains."""

import flax.struct

from rl4reason.devices.mesh import Tree
from rl4reason.matwm.replay import Replay


class TeamState(flax.struct.PyTreeNode):
  """The state of MATWM's training, as a pytree. A checkpoint stores its fields by name.

  Attributes:
    weights: the world model's variables under "world", and under "agents" the parameters of the
      "actor" and the "critic".
    optimizer: Adam's moments for both, the critic's moving average, and the scale of advantages.
    replay: the team's latest steps.
    play: the episode under way and the agents' memory of it, if the environment is written in JAX.
  """

  weights: Tree
  optimizer: Tree
  replay: Replay
  play: Tree | None = None

  def trees(self) -> dict[str, Tree]:
    """Returns the fields that a checkpoint stores, by name."""
    return {name: tree for name, tree in vars(self).items() if tree is not None}
