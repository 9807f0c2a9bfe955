"""Rollouts inside the world model. Each agent imagines alone, from a stretch of its real past."""

import functools
from collections.abc import Callable
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp

from rl4reason.world_model import distributions as dist
from rl4reason.world_model.replay import Windows
from rl4reason.world_model.world import Memory, World

# From states [B, S], legal actions [B, A], the step's number and a key, to actions [B].
Policy = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]


class ImaginedRollout(flax.struct.PyTreeNode):
  states: jax.Array  # [H + 1, B, S]
  legal: jax.Array  # [H, B, A]
  actions: jax.Array  # [H, B]
  rewards: jax.Array
  continues: jax.Array  # Chances, not draws.


def imagine(
  world: World, variables: Any, policy: Policy, past: Windows, horizon: int, key: jax.Array
) -> ImaginedRollout:
  """Starts at the last step of `past`, as an agent does in play: on what it sees and may do."""
  call = functools.partial(method_of, world, variables)
  start_key, key = jax.random.split(key)
  latents = dist.sample_latent(call("posterior", past.observations), start_key)
  known = (past.episodes == past.episodes[:, -1:])[:, :-1]
  memory = call("recall", latents[:, :-1], past.actions[:, :-1], past.agents, known, horizon + 1)

  def step(carry: tuple[Memory, jax.Array, jax.Array], number: jax.Array) -> tuple[Any, Any]:
    memory, latent, legal = carry
    action_key, latent_key = jax.random.split(jax.random.fold_in(key, number))
    memory, state = call("perceive", memory, latent)
    actions = policy(state, legal, number, action_key)
    memory = call("advance", memory, latent, actions, past.agents)
    latent = dist.sample_latent(call("prior", memory.hidden), latent_key)
    carry = memory, latent, call("legal", latent, past.agents)
    return carry, (state, legal, actions, memory.hidden)

  start = memory, latents[:, -1], past.legal[:, -1]
  (memory, latent, _), (states, legal, actions, hidden) = jax.lax.scan(
    step, start, jnp.arange(horizon)
  )
  states = jnp.concatenate([states, call("perceive", memory, latent)[1][None]])
  return ImaginedRollout(states, legal, actions, *call("outcome", hidden))


def method_of(world: World, variables: Any, name: str, *args: Any) -> Any:
  return world.apply(variables, *args, method=name)
