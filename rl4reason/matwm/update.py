"""The state of a team in training, and MATWM's updates of the world model and of the agents."""

from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import optax

from rl4reason.devices.mesh import Tree
from rl4reason.learner.optimizer import adam_step
from rl4reason.matwm.agents import Agents
from rl4reason.matwm.imagination import imagine, method_of
from rl4reason.matwm.replay import Replay

Metrics = dict[str, jax.Array]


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


def init_optimizer(agents: Agents, weights: Tree) -> Tree:
  """Returns `TeamState.optimizer` for new weights."""
  adam = optax.scale_by_adam()
  return {
    "world": adam.init(weights["world"]["params"]),
    "agents": adam.init(weights["agents"]),
    "slow_critic": weights["agents"]["critic"],
    "spread": jnp.zeros(agents.spec.size),
  }


def world_model_step(
  agents: Agents, state: TeamState, rate: Any, key: jax.Array
) -> tuple[TeamState, Metrics]:
  """Updates the world model on one batch of recent windows from the replay."""
  config, variables, moments = agents.config, state.weights["world"], state.optimizer["world"]
  batch_key, latent_key = jax.random.split(key)
  batch = state.replay.recent(config.replay, batch_key, moments.count)
  batch = batch.replace(rewards=config.env.reward_scale * batch.rewards)

  def loss_fn(params: Tree) -> tuple[jax.Array, Metrics]:
    return method_of(agents.world, variables | {"params": params}, "losses", batch, latent_key)

  (total, terms), grads = jax.value_and_grad(loss_fn, has_aux=True)(variables["params"])
  params, moments, norm = adam_step(
    config.world.optimizer, variables["params"], moments, grads, rate
  )
  metrics = {"loss": total, "grad_norm": norm} | {f"loss_{name}": x for name, x in terms.items()}
  return _with(state, {"world": variables | {"params": params}}, {"world": moments}), metrics


def actor_critic_step(
  agents: Agents, state: TeamState, rate: Any, key: jax.Array
) -> tuple[TeamState, Metrics]:
  """Updates the actors and critics on one batch of imagined rollouts."""
  config, imagination = agents.config.actor_critic, agents.config.imagination
  weights, kept = state.weights["agents"], state.optimizer
  past_key, imagination_key = jax.random.split(key)
  past = state.replay.uniform(
    imagination.per_agent(agents.spec.size), imagination.context + 1, past_key
  )

  def policy(states: jax.Array, legal: jax.Array, _: jax.Array, key: jax.Array) -> jax.Array:
    return jax.random.categorical(key, agents.actor_critic.log_probs(weights, states, legal))

  imagined = imagine(
    agents.world, state.weights["world"], policy, past, imagination.horizon, imagination_key
  )
  grad_fn = jax.grad(agents.actor_critic.losses, has_aux=True)
  bonus = config.entropy
  if config.anneal_entropy and config.optimizer.learning_rate:
    bonus *= rate / config.optimizer.learning_rate
  grads, (spread, metrics) = grad_fn(weights, kept["slow_critic"], kept["spread"], imagined, bonus)
  weights, moments, norm = adam_step(
    config.optimizer, weights, kept["agents"], grads, rate, stacked=not config.shared
  )
  slow = optax.incremental_update(weights["critic"], kept["slow_critic"], 1 - config.slow_decay)
  spread = jnp.where(jnp.isfinite(spread), spread, kept["spread"])
  kept = {"agents": moments, "slow_critic": slow, "spread": spread}
  return _with(state, {"agents": weights}, kept), metrics | {"grad_norm_agents": norm}


def _with(state: TeamState, weights: Tree, optimizer: Tree) -> TeamState:
  return state.replace(weights=state.weights | weights, optimizer=state.optimizer | optimizer)
