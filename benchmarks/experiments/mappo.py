"""MAPPO (arXiv:2103.01955) and IPPO, the model-free baselines, on MATWM's environments.

The agents share an actor, which is told who is acting. MAPPO's critic sees every agent's
observation, and IPPO's only its own. A time limit is bootstrapped, and a true end is not.
"""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from rl4reason.matwm import games
from rl4reason.matwm.distributions import legal_log_probs
from rl4reason.matwm.envs.interface import Env
from rl4reason.matwm.evaluation import scores

_WIDTH, _CLIP, _ENVS, _MINI_BATCHES = 128, 0.2, 5, 2


@dataclasses.dataclass(frozen=True)
class Settings:
  centralised: bool
  rollout: int  # Environment steps between updates, over all copies of the environment.
  learning_rate: float
  epochs: int
  entropy: float
  discount: float
  gae_lambda: float


class _Network(nn.Module):
  outputs: int
  gain: float

  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    for _ in range(2):
      x = nn.LayerNorm()(
        nn.relu(nn.Dense(_WIDTH, kernel_init=nn.initializers.orthogonal(2**0.5))(x))
      )
    return nn.Dense(self.outputs, kernel_init=nn.initializers.orthogonal(self.gain))(x)


class Ppo:
  """Only `centralised` and `rollout` are compiled in, so a search over the rest is quick."""

  def __init__(self, env: Env, centralised: bool, rollout: int) -> None:
    self._env, self._centralised, self._length = env, centralised, rollout // _ENVS
    self._actor, self._critic = _Network(env.spec.actions, 0.01), _Network(1, 1.0)
    self._adam = optax.chain(optax.clip_by_global_norm(0.5), optax.scale_by_adam(eps=1e-5))
    self._train, self._play = jax.jit(self._trained), jax.jit(self._played, static_argnums=2)

  def run(self, settings: Settings, seed: int, env_steps: int, episodes: int) -> dict[str, Any]:
    """Trains for `env_steps`, then plays new episodes greedily."""
    train_key, play_key = jax.random.split(jax.random.key(seed))
    params = self._train(dataclasses.asdict(settings), env_steps // settings.rollout, train_key)
    return scores(jax.device_get(self._play(params, play_key, episodes)), self._env.spec.has_wins)

  def _inputs(self, seen: jax.Array, everyone: bool) -> jax.Array:
    team, shape = self._env.spec.size, seen.shape[:-1]
    parts = [seen, jnp.broadcast_to(jnp.eye(team), (*shape, team))]
    joint = seen.reshape(*shape[:-1], 1, -1)
    parts += [jnp.broadcast_to(joint, (*shape, joint.shape[-1]))] if everyone else []
    return jnp.concatenate(parts, -1)

  def _log_probs(self, params: Any, seen: jax.Array, legal: jax.Array) -> jax.Array:
    logits: Any = self._actor.apply(params["actor"], self._inputs(seen, False))
    return legal_log_probs(logits, legal)

  def _values(self, params: Any, seen: jax.Array) -> jax.Array:
    values: Any = self._critic.apply(params["critic"], self._inputs(seen, self._centralised))
    return values[..., 0]

  def _turn(self, params: Any, game: games.Game, key: jax.Array) -> tuple[games.Game, Any]:
    begin_key, choice_key, move_key = jax.random.split(key, 3)
    game = games.ongoing(self._env, game, begin_key)
    log_probs = self._log_probs(params, game.outcome.observations, game.outcome.legal)
    game, turn = games.move(
      self._env, game, jax.random.categorical(choice_key, log_probs), move_key
    )
    return game, (turn, game.outcome.observations)

  def _trained(self, settings: dict[str, Any], updates: Any, key: jax.Array) -> Any:
    actor_key, critic_key, begin_key, key = jax.random.split(key, 4)
    begin = functools.partial(games.begin, self._env, 0)
    playing = jax.vmap(begin)(jax.random.split(begin_key, _ENVS))
    seen = playing.outcome.observations
    params = {
      "actor": self._actor.init(actor_key, self._inputs(seen, False)),
      "critic": self._critic.init(critic_key, self._inputs(seen, self._centralised)),
    }

    def update(number: jax.Array, carry: Any) -> Any:
      params, moments, playing = carry
      play_key, order_key = jax.random.split(jax.random.fold_in(key, number))
      turns = jax.vmap(functools.partial(self._turn, params))
      playing, played = jax.lax.scan(
        turns, playing, jax.random.split(play_key, (self._length, _ENVS))
      )
      batch = self._batch(params, settings, *played)
      rate = settings["learning_rate"] * (1 - number / updates)

      def descend(state: Any, rows: jax.Array) -> tuple[Any, None]:
        grads = jax.grad(self._loss)(state[0], jax.tree.map(lambda x: x[rows], batch), settings)
        steps, moments = self._adam.update(grads, state[1])
        return (optax.tree.add_scale(state[0], -rate, steps), moments), None

      def epoch(index: jax.Array, state: Any) -> Any:
        order = jax.random.permutation(jax.random.fold_in(order_key, index), self._length * _ENVS)
        return jax.lax.scan(descend, state, order.reshape(_MINI_BATCHES, -1))[0]

      return *jax.lax.fori_loop(0, settings["epochs"], epoch, (params, moments)), playing

    start = params, self._adam.init(params), playing
    return jax.lax.fori_loop(0, updates, update, start)[0]

  def _batch(self, params: Any, settings: dict[str, Any], turns: games.Turn, after: Any) -> Any:
    step, discount = turns.step, settings["discount"]
    values = self._values(params, step.observations)
    errors = (
      step.rewards + discount * step.continues[..., None] * self._values(params, after) - values
    )

    def back(later: jax.Array, now: Any) -> tuple[jax.Array, jax.Array]:
      advantage = now[0] + discount * settings["gae_lambda"] * ~now[1][:, None] * later
      return advantage, advantage

    advantages = jax.lax.scan(back, 0 * errors[0], (errors, turns.over), reverse=True)[1]
    scaled = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    batch = (
      step,
      self._log_probs(params, step.observations, step.legal),
      scaled,
      advantages + values,
    )
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch)

  def _loss(self, params: Any, batch: Any, settings: dict[str, Any]) -> jax.Array:
    step, old, advantages, returns = batch
    log_probs = self._log_probs(params, step.observations, step.legal)
    ratio = jnp.exp(jnp.take_along_axis(log_probs - old, step.actions[..., None], -1)[..., 0])
    gain = jnp.minimum(ratio * advantages, jnp.clip(ratio, 1 - _CLIP, 1 + _CLIP) * advantages)
    entropy = -(jnp.exp(log_probs) * log_probs).sum(-1)
    error = optax.huber_loss(self._values(params, step.observations), returns)
    return (error - gain - settings["entropy"] * entropy).mean()

  def _played(self, params: Any, key: jax.Array, episodes: int) -> games.Turn:
    def episode(key: jax.Array) -> games.Turn:
      def move(game: games.Game) -> tuple[games.Game, games.Turn]:
        log_probs = self._log_probs(params, game.outcome.observations, game.outcome.legal)
        own = jax.random.fold_in(key, game.length + 1)
        return games.move(self._env, game, log_probs.argmax(-1), own)

      first = move(games.begin(self._env, 0, jax.random.fold_in(key, 0)))
      return jax.lax.while_loop(lambda x: ~x[1].over, lambda x: move(x[0]), first)[1]

    return jax.vmap(episode)(jax.random.split(key, episodes))
