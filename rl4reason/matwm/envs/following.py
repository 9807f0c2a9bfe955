"""A toy of coordination, in which one agent must infer what the other is about to do."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rl4reason.matwm.envs.interface import Env, Outcome, Spec

_DOORS, _STEPS = 4, 6


class Following(Env):
  """Both agents push one of four doors at each step, and only the leader knows which is right.

  The follower glimpses the leader's last push, but with the chance `noise` it sees a random door
  instead. So it does best by weighing all that it has seen. The team earns a half if the leader is
  right, and a half more if the follower is too. It wins if both are right at the last step.
  """

  compiles = True

  def __init__(self, noise: float = 0.5) -> None:
    if not 0 <= noise <= 1:
      raise ValueError("noise must be from 0 to 1.")
    self._noise = float(noise)
    self.spec = Spec(("leader", "follower"), (_DOORS + 2,), (_DOORS, _DOORS), True)

  def reset(self, key: jax.Array) -> tuple[Any, Outcome]:
    state = {"door": jax.random.randint(key, (), 0, _DOORS), "time": jnp.int32(0)}
    return state, Outcome(*self._view(state, glimpse=-1), jnp.zeros(2))

  def step(self, key: jax.Array, state: Any, actions: Any) -> tuple[Any, Outcome]:
    noise_key, door_key = jax.random.split(key)
    is_noise = jax.random.bernoulli(noise_key, self._noise)
    glimpse = jnp.where(is_noise, jax.random.randint(door_key, (), 0, _DOORS), actions[0])
    is_right = actions == state["door"]
    rewards = jnp.full(2, 0.5 * is_right[0] + 0.5 * is_right.all())
    state = state | {"time": state["time"] + 1}
    over = state["time"] >= _STEPS
    return state, Outcome(*self._view(state, glimpse), rewards, over, True, over & is_right.all())

  def _view(self, state: Any, glimpse: Any) -> tuple[jax.Array, np.ndarray]:
    """Returns each agent's view of a door and of its own identity, and the legal actions."""
    doors = jax.nn.one_hot(jnp.stack([state["door"], glimpse]), _DOORS)
    return jnp.concatenate([doors, np.eye(2)], 1), self.spec.exists
