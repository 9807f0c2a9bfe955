"""Compares imagined rollouts with the real evaluation episodes that they start from."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from rl4reason.devices.compiling import Compiled
from rl4reason.devices.mesh import Tree
from rl4reason.matwm.actor_critic import lambda_returns
from rl4reason.matwm.agents import Agents
from rl4reason.matwm.imagination import imagine, method_of
from rl4reason.matwm.replay import Replay, Steps, Windows

_WINDOWS = {False: 512, True: 32}  # By whether observations are images.


@dataclasses.dataclass(frozen=True)
class Forecast:
  """B stretches of H + 1 steps. After the first, the world model is told only the actions."""

  real: np.ndarray  # The observations [H + 1, B, F].
  imagined: np.ndarray
  valid: np.ndarray  # [H + 1, B]: still the same episode.
  guesses: np.ndarray | None  # [B, N - 1], of the teammates' actions at the first step
  windows: Windows  # The stretches, after their context.
  first_rewards: np.ndarray  # [B], as imagined, in the environment's units.
  # The mean discounted sums of H rewards: the real one, and one that the actor plays in the model.
  returns: dict[str, float]

  def errors(self) -> dict[str, list[float]]:
    """Returns the mean squared errors 1, 2, ... steps ahead, as far as any episode lasted."""
    ahead = [t for t in range(1, len(self.real)) if self.valid[t].any()]
    guesses = {"imagined": self.imagined, "repeated": self.real[:1].repeat(len(self.real), 0)}
    return {
      name: [float(np.square(x[t] - self.real[t])[self.valid[t]].mean()) for t in ahead]
      for name, x in guesses.items()
    }

  def by_action(self, health: Mapping[str, list[int]]) -> list[dict[str, float]]:
    """Returns, for each first action that was taken, its mean real and imagined reward.

    Each also has the mean absolute error, one step later, of the features that `health` names.
    """
    actions, real = self.windows.actions[:, 0], self.windows.rewards[:, 0]
    errors = np.abs(self.imagined[1] - self.real[1])
    return [
      {
        "action": action,
        "share": float((taken := actions == action).mean()),
        "real_reward": float(real[taken].mean()),
        "imagined_reward": float(self.first_rewards[taken].mean()),
      }
      | {
        f"health_error_{whose}": float(own.mean())
        for whose, places in health.items()
        if (own := errors[taken & self.valid[1]][:, places]).size
      }
      for action in np.unique(actions).tolist()
    ]

  def metrics(self, health: Mapping[str, list[int]]) -> dict[str, Any]:
    """Returns the model's errors, each beside the truth or a guess that needs no model."""
    found = {**self.returns, "prediction_error": self.errors(), "by_action": self.by_action(health)}
    if self.guesses is not None:
      taken, who = self.windows.teammates[:, 0], self.windows.agents
      # Each teammate's own commonest action, found in hindsight.
      counts = [np.bincount(x).max() for agent in set(who) for x in taken[who == agent].T]
      found["teammate_accuracy"] = {
        "predicted": float((self.guesses == taken).mean()),
        "commonest": float(sum(counts) / taken.size),
      }
    return found


class Forecaster:
  """Rolls the world model forward from real states, to compare it with the real episodes."""

  def __init__(self, agents: Agents) -> None:
    self._agents, self._imagine = agents, Compiled(self._imagine_from)

  def __call__(self, weights: Tree, steps: Steps, key: jax.Array) -> Forecast | None:
    """Imagines from evenly spread places in `steps`, or returns None if they are too few."""
    spec, config = self._agents.spec, self._agents.config
    context, horizon = config.imagination.context, config.imagination.horizon
    if (places := len(steps.actions) - context - horizon) < 1:
      return None
    rows = np.arange(_WINDOWS[spec.is_image] // spec.size * spec.size or spec.size)
    starts, agents = rows * places // len(rows), rows % spec.size
    windows = Replay(steps, 0).windows(starts, agents, context + 1 + horizon)
    as_played, by_actor = (
      jax.device_get(self._imagine(weights, windows, np.bool_(x), key)) for x in (True, False)
    )
    later = jax.device_get(_part(windows, slice(context, None)))
    valid, scale = (later.episodes == later.episodes[:, :1]).T, config.env.reward_scale
    discount = config.actor_critic.discount
    # The model knows of no time limit, so it is stopped where one cut the real episode short.
    is_cut = (valid[:-1] & ~valid[1:]) & later.continues.T[:-1]
    imagined = _mean_return(by_actor["rewards"] / scale, discount * by_actor["continues"] * ~is_cut)
    real = _mean_return(later.rewards.T[:-1], discount * valid[1:])
    return Forecast(
      later.observations.swapaxes(0, 1).astype(np.float32),
      as_played["observations"],
      valid,
      as_played["guesses"],
      later,
      as_played["rewards"][0] / scale,
      {"imagined_return": imagined, "real_return": real},
    )

  def _imagine_from(
    self, weights: Tree, windows: Windows, is_as_played: jax.Array, key: jax.Array
  ) -> dict[str, Any]:
    """Imagines with the actions that were played, or else with the actor's own."""
    world, config = self._agents.world, self._agents.config
    context, horizon = config.imagination.context, config.imagination.horizon

    def policy(states: Any, legal: Any, number: jax.Array, key: Any) -> jax.Array:
      log_probs = self._agents.actor_critic.log_probs(weights["agents"], states, legal)
      greedy = config.evaluation.greedy
      own = log_probs.argmax(-1) if greedy else jax.random.categorical(key, log_probs)
      return jax.numpy.where(is_as_played, windows.actions[:, context + number], own)

    past = _part(windows, slice(context + 1))
    found = imagine(world, weights["world"], policy, past, horizon, key)
    return {
      "observations": method_of(world, weights["world"], "decode", world.latents_in(found.states)),
      "guesses": world.teammate_guesses(found.states[0]),
      "rewards": found.rewards,
      "continues": found.continues,
    }


def _mean_return(rewards: Any, discounts: Any) -> float:
  """Returns the mean discounted sum of `rewards` [H, B], with no value after the last step."""
  no_values: Any = np.zeros((len(rewards) + 1, rewards.shape[1]), np.float32)
  return float(lambda_returns(rewards, discounts, no_values, 1.0)[0].mean())


def _part(windows: Windows, steps: slice) -> Windows:
  cut = functools.partial(jax.tree.map, lambda x: x[:, steps])
  return cut(windows.replace(agents=None)).replace(agents=windows.agents)
