"""A team's networks together, and how they choose actions in play."""

import functools
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from rl4reason.devices.compiling import Compiled
from rl4reason.devices.mesh import Tree
from rl4reason.matwm import distributions as dist
from rl4reason.matwm.actor_critic import ActorCritic
from rl4reason.matwm.config import MatwmConfig
from rl4reason.matwm.envs.interface import Spec
from rl4reason.matwm.imagination import method_of, roll_forward
from rl4reason.matwm.replay import Replay, Steps
from rl4reason.matwm.world import World
from rl4reason.models.weights import placed, unboxed


class Past(flax.struct.PyTreeNode):
  """Each agent's last few steps, [N, context]. They are read again with each step's weights."""

  latents: jax.Array
  actions: jax.Array
  known: jax.Array  # False before the episode began.


class Agents:
  """A team's networks. Their weights are {"world": variables, "agents": {"actor", "critic"}}."""

  def __init__(self, config: MatwmConfig, spec: Spec) -> None:
    self.config, self.spec = config, spec
    self.world, self.actor_critic = World(config.world, spec), ActorCritic(config, spec)

  def init(self, key: jax.Array) -> Tree:
    """Returns new weights for all the networks."""
    return unboxed(self._boxed(key))

  def abstract_weights(self, mesh: Mesh) -> Tree:
    """Returns the weights' shapes and shardings on a mesh."""
    return placed(mesh, jax.eval_shape(lambda: self._boxed(jax.random.key(0))))

  def no_past(self) -> Past:
    """Returns the memory of agents that have taken no step yet."""
    world, shape = self.config.world, (self.spec.size, self.config.imagination.context)
    latents = jnp.zeros((*shape, world.latents * world.classes))
    return Past(latents, jnp.zeros(shape, jnp.int32), jnp.zeros(shape, bool))

  def choose(
    self, weights: Tree, past: Past, first: Any, observations: Any, legal: Any, key: Any
  ) -> tuple[Past, jax.Array]:
    """Returns the new past and the team's actions [N], which are greedy without a key."""
    call = functools.partial(method_of, self.world, weights["world"])
    latent_key, action_key = (None, None) if key is None else jax.random.split(key)
    known, who = past.known & ~jnp.asarray(first), np.arange(self.spec.size)
    latents = dist.sample_latent(call("posterior", observations), latent_key)
    memory = call("recall", past.latents, past.actions, who, known, 1)
    states = call("perceive", memory, latents)[1]
    log_probs = self.actor_critic.log_probs(weights["agents"], states, legal)
    if action_key is None:
      actions = log_probs.argmax(-1)
    else:
      actions = jax.random.categorical(action_key, log_probs)
    now = Past(latents, actions, jnp.ones(len(who), bool))
    return jax.tree.map(_shifted, past.replace(known=known), now), actions

  def imagine(
    self,
    weights: Tree,
    past: Past,
    first: Any,
    observations: Any,
    legal: Any,
    steps: int,
    greedy: bool,
    key: jax.Array,
  ) -> dict[str, Any]:
    """Returns the fields of `ImaginedFuture` as arrays [steps, N, ...], from `choose`'s inputs."""
    call = functools.partial(method_of, self.world, weights["world"])
    latent_key, key = jax.random.split(key)
    known, who = past.known & ~jnp.asarray(first), np.arange(self.spec.size)
    latents = dist.sample_latent(call("posterior", observations), None if greedy else latent_key)
    memory = call("recall", past.latents, past.actions, who, known, steps + 1)

    def policy(states: jax.Array, legal: jax.Array, _: jax.Array, key: jax.Array) -> jax.Array:
      log_probs = self.actor_critic.log_probs(weights["agents"], states, legal)
      return log_probs.argmax(-1) if greedy else jax.random.categorical(key, log_probs)

    start = memory, latents, legal
    found = roll_forward(self.world, weights["world"], policy, start, who, steps, key)
    return {
      "actions": found.actions,
      "rewards": found.rewards,
      "continues": found.continues,
      "observations": call("decode", self.world.latents_in(found.states[1:])),
      "teammate_actions": self.world.teammate_guesses(found.states[:-1]),
    }

  def _boxed(self, key: jax.Array) -> Tree:
    world_key, agents_key = jax.random.split(key)
    who, past = np.arange(self.spec.size), self.no_past()
    batch = Replay(Steps.zeros(self.spec, 2), 2).windows(0 * who, who, 2)
    world = self.world.init(world_key, batch, key, method="losses")
    call = functools.partial(method_of, self.world, world)
    memory = call("recall", past.latents, past.actions, who, past.known, 1)
    states = call("perceive", memory, past.latents[:, 0])[1]
    return {"world": world, "agents": self.actor_critic.init(agents_key, states)}


class Chooser:
  """`Agents.choose` for a loop in Python. It keeps the past from one call to the next."""

  def __init__(self, agents: Agents) -> None:
    self._choose, self.past = Compiled(agents.choose), agents.no_past()

  def __call__(self, weights: Tree, first: Any, observations: Any, legal: Any, key: Any) -> Any:
    self.past, actions = self._choose(weights, self.past, first, observations, legal, key)
    return actions


def _shifted(earlier: jax.Array, latest: jax.Array) -> jax.Array:
  return jnp.concatenate([earlier[:, 1:], latest[:, None]], 1)
