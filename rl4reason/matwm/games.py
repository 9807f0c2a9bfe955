"""Playing an environment, episode after episode."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from rl4reason.matwm.envs.interface import Env, Outcome
from rl4reason.matwm.replay import Steps
from rl4reason.runtime.errors import UserError

MAX_EPISODE = 100_000


class Game(flax.struct.PyTreeNode):
  """An episode under way."""

  state: Any
  outcome: Outcome
  episode: Any
  length: Any
  earned: Any  # The return so far, as a mean over the agents.

  def view(self) -> tuple[Any, Any, Any]:
    """Returns whether the episode has just begun, the observations and the legal actions."""
    return self.length == 0, self.outcome.observations, self.outcome.legal


class Turn(flax.struct.PyTreeNode):
  """A step for the replay, and where it left its episode."""

  step: Steps
  over: Any
  won: Any
  length: Any
  earned: Any


Player = Callable[[Game, jax.Array], Any]  # From a game and a key to the team's actions.


def begin(env: Env, episode: Any, key: jax.Array) -> Game:
  """Resets the environment, and returns its new episode."""
  return _typed(env, Game(*env.reset(key), episode, np.int32(0), np.float32(0)))


def ongoing(env: Env, game: Game, key: jax.Array) -> Game:
  """Returns the game, or a new one if it is over. The environment must be written in JAX."""
  return jax.lax.cond(game.outcome.over, lambda: begin(env, game.episode + 1, key), lambda: game)


def move(env: Env, game: Game, actions: Any, key: jax.Array) -> tuple[Game, Turn]:
  """Takes one step, and returns the game after it with the step's record."""
  state, outcome = env.step(key, game.state, actions)
  seen, earned = game.outcome, game.earned + outcome.rewards.mean()
  game = _typed(env, Game(state, outcome, game.episode, game.length + 1, earned))
  outcome = game.outcome
  step = Steps(
    seen.observations, seen.legal, actions, outcome.rewards, outcome.continues, game.episode
  )
  return game, Turn(step, outcome.over, outcome.won, game.length, earned)


def _typed(env: Env, game: Game) -> Game:
  """Removes weak types, so that a new, a stepped and a restored game share one compiled program."""
  if not env.compiles:
    return game
  return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), game)


class EnvRunner:
  """Plays episodes in a Python loop, which works for every environment."""

  def __init__(self, env: Env) -> None:
    self.env, jit = env, jax.jit if env.compiles else lambda function: function
    self.begin, self.move = (jit(functools.partial(x, env)) for x in (begin, move))

  def play(self, player: Player, key: jax.Array, episode: int = 0) -> Iterator[tuple[Game, Turn]]:
    """Yields every step of endless episodes, which are numbered from `episode`."""
    while True:
      key, own, _ = _three_keys(key)
      game = self.begin(np.int32(episode), own)
      for _ in range(MAX_EPISODE):
        key, player_key, own = _three_keys(key)
        game, turn = self.move(game, np.asarray(player(game, player_key)), own)
        turn = jax.device_get(turn)
        if not np.isfinite(turn.earned):
          raise UserError(f"The environment gave the rewards {turn.step.rewards}.")
        yield game, turn
        if turn.over:
          break
      else:
        raise UserError(f"An episode went on for {MAX_EPISODE:,} steps. Give it a time limit.")
      episode += 1


def at_random(game: Game, key: jax.Array) -> jax.Array:
  """Returns a random legal action for each agent."""
  return _any_legal(game.outcome.legal, key)


def stacked(items: list[Any]) -> Any:
  """Stacks a list of pytrees along a new leading axis."""
  return jax.tree.map(lambda *xs: np.stack(xs), *items)


@jax.jit
def _any_legal(legal: jax.Array, key: jax.Array) -> jax.Array:
  return jax.random.categorical(key, jnp.where(legal, 0, -jnp.inf))


@jax.jit
def _three_keys(key: jax.Array) -> tuple[jax.Array, ...]:
  return tuple(jax.random.split(key, 3))
