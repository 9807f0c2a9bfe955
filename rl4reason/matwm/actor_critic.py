"""Each agent's actor and critic, which learn from imagined rollouts alone.

The critic is semi-centralised: it sees what the agent expects its teammates to do, and no more.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from rl4reason.matwm import distributions as dist
from rl4reason.matwm.config import ActorCriticConfig, MatwmConfig
from rl4reason.matwm.envs.interface import Spec
from rl4reason.matwm.imagination import ImaginedRollout
from rl4reason.matwm.networks import MLP

# The least that advantages are divided by, for each value of `actor_critic.scale_by`.
_MIN_SCALE = {"returns": 1.0, "advantages": 0.1}
_stop = jax.lax.stop_gradient


class PerAgent(nn.Module):
  """An MLP for each agent, on states [..., B, S] whose row i is that of agent i mod N."""

  config: ActorCriticConfig
  agents: int
  outputs: int

  @nn.compact
  def __call__(self, states: jax.Array) -> jax.Array:
    sizes = self.config.width, self.config.layers, self.outputs
    if self.config.shared:
      who = jax.nn.one_hot(np.arange(states.shape[-2]) % self.agents, self.agents)
      who = jnp.broadcast_to(who, (*states.shape[:-1], self.agents))
      return MLP(*sizes, silent=True)(jnp.concatenate([states, who], -1))
    by_agent = states.reshape(*states.shape[:-2], -1, self.agents, states.shape[-1])
    each = nn.vmap(
      MLP,
      variable_axes={"params": 0},
      split_rngs={"params": True},
      in_axes=by_agent.ndim - 2,
      out_axes=by_agent.ndim - 2,
      metadata_params={nn.PARTITION_NAME: None},
    )
    return each(*sizes, silent=True)(by_agent).reshape(*states.shape[:-1], -1)


class ActorCritic:
  """The actor's and the critic's modules, with their losses."""

  def __init__(self, config: MatwmConfig, spec: Spec) -> None:
    self._config, self._limit = config.actor_critic, config.world.bin_limit
    self._two_hot = self._config.critic == "two_hot"
    self.actor = PerAgent(self._config, spec.size, spec.actions)
    self.critic = PerAgent(self._config, spec.size, config.world.bins if self._two_hot else 1)

  def init(self, key: jax.Array, states: jax.Array) -> dict[str, Any]:
    """Returns new parameters for the actor and the critic."""
    actor_key, critic_key = jax.random.split(key)
    return {
      "actor": self.actor.init(actor_key, states)["params"],
      "critic": self.critic.init(critic_key, states)["params"],
    }

  def log_probs(self, weights: Any, states: jax.Array, legal: jax.Array) -> jax.Array:
    """Returns the policy's log-probabilities [..., B, A], over the legal actions alone."""
    logits: Any = self.actor.apply({"params": weights["actor"]}, states)
    return dist.legal_log_probs(logits, legal)

  def losses(
    self, weights: Any, slow_critic: Any, spread: jax.Array, imagined: ImaginedRollout, bonus: Any
  ) -> tuple[jax.Array, tuple[jax.Array, dict[str, jax.Array]]]:
    """Returns the loss, with each agent's new `spread` [N] and the metrics.

    `spread` is a moving average of the range from the 5th to the 95th percentile of returns or of
    advantages, by which advantages are divided. `bonus` is the weight of the policy's entropy.
    """
    config = self._config
    outputs: Any = self.critic.apply({"params": weights["critic"]}, imagined.states)
    values = _stop(self._value(outputs))
    slow = self._value(self.critic.apply({"params": slow_critic}, imagined.states[:-1]))
    discounts = config.discount * imagined.continues
    returns = lambda_returns(imagined.rewards, discounts, values, config.return_lambda)
    advantages = returns - values[:-1]
    measured = advantages if config.scale_by == "advantages" else returns
    low, high = jnp.percentile(measured.reshape(-1, len(spread)), np.array([5, 95]), axis=0)
    spread = config.scale_decay * spread + (1 - config.scale_decay) * (high - low)
    scale = jnp.maximum(_MIN_SCALE[config.scale_by], spread)
    scale = jnp.tile(scale, returns.shape[1] // len(spread))

    # A step counts as much as the episode is likely to reach it.
    reached = jnp.cumprod(jnp.concatenate([jnp.ones_like(values[:1]), imagined.continues[:-1]]), 0)
    log_probs = self.log_probs(weights, imagined.states[:-1], imagined.legal)
    taken = (log_probs * jax.nn.one_hot(imagined.actions, log_probs.shape[-1])).sum(-1)
    entropy = -(jnp.exp(log_probs) * log_probs).sum(-1)
    actor = -advantages / scale * taken - bonus * entropy
    critic = self._error(outputs[:-1], returns) + self._error(outputs[:-1], slow)
    terms = {"loss_actor": (reached * actor).mean(), "loss_critic": (reached * critic).mean()}
    metrics = {"entropy": (reached * entropy).sum() / reached.sum(), "value": values[0].mean()}
    return terms["loss_actor"] + terms["loss_critic"], (spread, terms | metrics)

  def _value(self, outputs: Any) -> jax.Array:
    return dist.two_hot_mean(outputs, self._limit) if self._two_hot else outputs[..., 0]

  def _error(self, outputs: jax.Array, target: jax.Array) -> jax.Array:
    if self._two_hot:
      return dist.two_hot_loss(outputs, target, self._limit)
    return jnp.square(outputs[..., 0] - target)


def lambda_returns(
  rewards: jax.Array, discounts: jax.Array, values: jax.Array, mix: float
) -> jax.Array:
  """Computes λ-returns [H, ...] from H rewards and discounts and H + 1 values, with λ = `mix`.

  G_t = r_t + d_t [(1 - λ) V_{t+1} + λ G_{t+1}], and G_H = V_H.
  """

  def back(later: jax.Array, step: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
    reward, discount, next_value = step
    result = reward + discount * ((1 - mix) * next_value + mix * later)
    return result, result

  return jax.lax.scan(back, values[-1], (rewards, discounts, values[1:]), reverse=True)[1]
