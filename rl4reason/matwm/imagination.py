"""Rollouts inside the world model. Each agent imagines alone, from a stretch of its real past."""

import functools
from collections.abc import Callable
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp

from rl4reason.matwm import distributions as dist
from rl4reason.matwm.replay import Windows
from rl4reason.matwm.world import Memory, World

# From states [B, S], legal actions [B, A], the step's number and a key, to actions [B].
Policy = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]


class ImaginedRollout(flax.struct.PyTreeNode):
  """B trajectories of H steps, which the world model predicted under the actor's policy."""

  states: jax.Array  # [H + 1, B, S]
  legal: jax.Array  # [H, B, A]
  actions: jax.Array  # [H, B]
  rewards: jax.Array
  continues: jax.Array  # The predicted probability that the episode goes on.


def imagine(
  world: World, variables: Any, policy: Policy, past: Windows, horizon: int, key: jax.Array
) -> ImaginedRollout:
  """Imagines `horizon` steps from the last step of each window of real steps."""
  start_key, key = jax.random.split(key)
  latents = dist.sample_latent(
    method_of(world, variables, "posterior", past.observations), start_key
  )
  known = (past.episodes == past.episodes[:, -1:])[:, :-1]
  remembered = latents[:, :-1], past.actions[:, :-1], past.agents, known
  memory = method_of(world, variables, "recall", *remembered, horizon + 1)
  start = memory, latents[:, -1], past.legal[:, -1]
  return roll_forward(world, variables, policy, start, past.agents, horizon, key)


def roll_forward(
  world: World,
  variables: Any,
  policy: Policy,
  start: tuple[Memory, jax.Array, jax.Array],
  agents: Any,
  horizon: int,
  key: jax.Array,
) -> ImaginedRollout:
  """Imagines `horizon` steps, from each row's memory, its present latent and its legal actions."""
  call = functools.partial(method_of, world, variables)

  def step(carry: tuple[Memory, jax.Array, jax.Array], number: jax.Array) -> tuple[Any, Any]:
    memory, latent, legal = carry
    action_key, latent_key = jax.random.split(jax.random.fold_in(key, number))
    memory, state = call("perceive", memory, latent)
    actions = policy(state, legal, number, action_key)
    memory = call("advance", memory, latent, actions, agents)
    latent = dist.sample_latent(call("prior", memory.hidden), latent_key)
    carry = memory, latent, call("legal", latent, agents)
    return carry, (state, legal, actions, memory.hidden)

  (memory, latent, _), (states, legal, actions, hidden) = jax.lax.scan(
    step, start, jnp.arange(horizon)
  )
  states = jnp.concatenate([states, call("perceive", memory, latent)[1][None]])
  return ImaginedRollout(states, legal, actions, *call("outcome", hidden))


def method_of(world: World, variables: Any, name: str, *args: Any) -> Any:
  """Calls a method of the world model by its name, with these variables."""
  return world.apply(variables, *args, method=name)
