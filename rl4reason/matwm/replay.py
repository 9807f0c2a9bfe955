"""A ring of the team's latest steps, and windows of one agent's stream drawn from it.

Axes: C steps kept, N agents, B windows, T steps of a window, F numbers in an observation.
"""

import math
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from rl4reason.devices.mesh import constrain
from rl4reason.matwm.config import ReplayConfig
from rl4reason.matwm.envs.interface import Spec


class Steps(flax.struct.PyTreeNode):
  """One step of the team, or many along a leading axis."""

  observations: jax.Array  # [N, F]
  legal: jax.Array  # [N, actions]
  actions: jax.Array  # [N]
  rewards: jax.Array  # [N]
  continues: jax.Array  # [], false after a true end. A time limit leaves it true.
  episodes: jax.Array  # [], the episode's number

  @classmethod
  def zeros(cls, spec: Spec, count: int) -> "Steps":
    team = count, spec.size
    return cls(
      jnp.zeros((*team, math.prod(spec.observation)), spec.dtype),
      jnp.zeros((*team, spec.actions), bool),
      jnp.zeros(team, jnp.int32),
      jnp.zeros(team),
      jnp.zeros(count, bool),
      jnp.zeros(count, jnp.int32),
    )


class Windows(Steps):
  """[B, T] steps, each window as one agent lived it."""

  teammates: jax.Array  # [B, T, N - 1], the others' actions in the order of the team
  agents: jax.Array  # [B]


class Replay(flax.struct.PyTreeNode):
  """A ring buffer of the team's steps."""

  steps: Steps
  count: jax.Array | int  # [], of all steps ever added. Step n is at n mod C.

  @property
  def capacity(self) -> int:
    return len(self.steps.actions)

  @property
  def kept(self) -> jax.Array:
    return jnp.minimum(self.count, self.capacity)

  def add(self, steps: Steps) -> "Replay":
    """Returns the replay with more steps, which overwrite the oldest."""
    places = (self.count + jnp.arange(len(steps.actions))) % self.capacity
    ring = jax.tree.map(lambda ring, x: ring.at[places].set(x), self.steps, steps)
    return Replay(ring, self.count + len(places))

  def recent(self, config: ReplayConfig, key: jax.Array, turn: Any) -> Windows:
    """Windows that do not overlap, each with a weight of `decay` to the power of its age.

    The ring is tiled from a random offset, and Gumbel top-k draws tiles without replacement. Agents
    take turns at the rows that are left over when the team does not divide the batch.
    """
    team, length = self.steps.actions.shape[1], config.window
    offset_key, noise_key = jax.random.split(key)
    ages = jax.random.randint(offset_key, (), 0, length) + length * np.arange(
      self.capacity // length
    )
    scores = ages * math.log(config.decay) + jax.random.gumbel(noise_key, (team, len(ages)))
    scores = jnp.where(ages + length <= self.kept, scores, -jnp.inf)
    _, tiles = jax.lax.top_k(scores, -(-config.batch // team))
    rows = np.arange(config.batch)
    agents = (rows + turn * config.batch) % team
    return self.windows(self.count - ages[tiles[agents, rows // team]] - length, agents, length)

  def uniform(self, per_agent: int, length: int, key: jax.Array) -> Windows:
    """Returns windows from anywhere in the replay. Row i is that of agent i mod N."""
    agents = np.tile(np.arange(self.steps.actions.shape[1]), per_agent)
    ages = jax.random.randint(key, agents.shape, length, self.kept + 1)
    return self.windows(self.count - ages, agents, length)

  def windows(self, starts: Any, agents: Any, length: int) -> Windows:
    """Returns the windows that begin at these steps, each as one agent saw it."""
    places, steps = (starts[:, None] + np.arange(length)) % self.capacity, self.steps
    others = np.arange(steps.actions.shape[1] - 1)
    others = others + (others >= agents[:, None])
    # What has no axis of agents is the whole team's.
    own = jax.tree.map(lambda x: x[places, agents[:, None]] if x.ndim > 1 else x[places], steps)
    teammates = steps.actions[places[..., None], others[:, None]]
    found = Windows(**vars(own), teammates=teammates, agents=agents)
    return jax.tree.map(lambda x: constrain(jnp.asarray(x), "batch"), found)
