"""A step of MATWM: play a little and update once, many times over."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from rl4reason.runtime.compiling import Compiled
from rl4reason.runtime.mesh import Tree, abstract_batch, sharding, shardings_of
from rl4reason.world_model import games
from rl4reason.world_model.agents import Agents, Chooser
from rl4reason.world_model.games import EnvRunner, Game, Turn
from rl4reason.world_model.replay import Replay, Steps
from rl4reason.world_model.update import Metrics, fresh_optimizer, update
from rl4reason.world_model.world import statistics_of


class Learner:
  """Owns `state`: weights, optimizer, replay and, if the environment compiles, the game under way.

  It holds shapes until `start` fills it, or a checkpoint is put in its place.
  """

  def __init__(self, agents: Agents, runner: EnvRunner, mesh: Mesh) -> None:
    self._agents, self._config, self._runner, self._mesh = agents, agents.config, runner, mesh
    self.state = self._abstract_state()
    outputs = shardings_of(self.state), sharding(mesh, (), ())
    body = self._scanned if runner.env.compiles else self._round
    self.program = Compiled(body, fused_sums=True, donate_argnums=0, out_shardings=outputs)
    self._turns: Iterator[tuple[Game, Turn]] | None = None

  def start(self, key: jax.Array) -> None:
    """New weights, and a replay of random play."""
    play_key, init_key = jax.random.split(key)
    played = self._runner.play(games.at_random, play_key)
    turns = [turn for _, turn in itertools.islice(played, self._config.random_env_steps)]
    steps = games.stacked([turn.step for turn in turns])
    statistics = statistics_of(steps.observations, self._agents.spec, self._config.world)
    fresh = jax.jit(self._fresh, out_shardings=shardings_of(self.state))
    self.state = fresh(_plain(init_key), steps, statistics)

  def step(self, number: int, key: jax.Array) -> dict[str, float]:
    if self._runner.env.compiles:
      with jax.set_mesh(self._mesh):
        self.state, found = self.program(self.state, self._rates(number), _plain(key))
    else:
      found = self._looped(number, key)
    turns, metrics = jax.device_get(found)
    row = {name: float(x.mean()) for name, x in metrics.items()}
    row["skipped_updates"] = int(metrics["skipped_updates"].sum())
    if (over := turns.over).any():
      row |= {
        "return": float(turns.earned[over].mean()),
        "length": float(turns.length[over].mean()),
      }
      row |= {"win_rate": float(turns.won[over].mean())} if self._agents.spec.has_wins else {}
    return row

  def compile(self) -> Any:
    """The executable of `program`, from shapes alone."""
    given = [self._rates(0), _plain(jax.random.key(0))]
    if not self._runner.env.compiles:
      given.append(Steps.zeros(self._agents.spec, self._config.env_steps_per_update))
    with jax.set_mesh(self._mesh):
      return self.program.ahead_of_time(self.state, *self._replicated(given))

  def _scanned(self, state: Tree, rates: Tree, key: Any) -> tuple[Tree, tuple[Turn, Metrics]]:
    config, env = self._config, self._runner.env

    def turn(weights: Tree, play: Tree, key: jax.Array) -> tuple[Tree, Turn]:
      begin_key, choice_key, move_key = jax.random.split(key, 3)
      game = games.ongoing(env, play["game"], begin_key)
      past, actions = self._agents.choose(weights, play["past"], *game.view(), choice_key)
      game, taken = games.move(env, game, actions, move_key)
      return {"game": game, "past": past}, taken

    def play_and_update(state: Tree, key: jax.Array) -> tuple[Tree, tuple[Turn, Metrics]]:
      keys = jax.random.split(key, config.env_steps_per_update + 1)
      play, turns = jax.lax.scan(functools.partial(turn, state["weights"]), state["play"], keys[1:])
      state, metrics = self._round(state | {"play": play}, rates, keys[0], turns.step)
      return state, (turns.replace(step=None), metrics)

    rounds = config.env_steps_per_step // config.env_steps_per_update
    return jax.lax.scan(play_and_update, state, jax.random.split(key, rounds))

  def _looped(self, number: int, key: jax.Array) -> tuple[Turn, Metrics]:
    """As `_scanned`. Such a game cannot be saved, so a resumed run begins a new episode."""
    config, (key, play_key) = self._config, jax.random.split(key)
    if self._turns is None:
      episode = int(self.state["replay"].steps.episodes.max()) + 1
      player = functools.partial(self._player, Chooser(self._agents))
      self._turns = self._runner.play(player, play_key, episode)
    turns, metrics = [], []
    for own in jax.random.split(key, config.env_steps_per_step // config.env_steps_per_update):
      latest = [turn for _, turn in itertools.islice(self._turns, config.env_steps_per_update)]
      steps = games.stacked([turn.step for turn in latest])
      with jax.set_mesh(self._mesh):
        self.state, found = self.program(self.state, self._rates(number), _plain(own), steps)
      turns += [turn.replace(step=None) for turn in latest]
      metrics.append(found)
    return games.stacked(turns), games.stacked(metrics)

  def _player(self, choose: Chooser, game: Game, key: jax.Array) -> jax.Array:
    with jax.set_mesh(self._mesh):
      return choose(self.state["weights"], *game.view(), _plain(key))

  def _round(self, state: Tree, rates: Tree, key: Any, steps: Steps) -> tuple[Tree, Metrics]:
    return update(self._agents, state | {"replay": state["replay"].add(steps)}, rates, key)

  def _rates(self, number: int) -> dict[str, np.float32]:
    parts: dict[str, Any] = {"world": self._config.world, "agents": self._config.actor_critic}
    return {name: np.float32(x.optimizer.rate_at(number)) for name, x in parts.items()}

  def _fresh(self, key: Any, steps: Steps, statistics: Tree) -> Tree:
    agents, env = self._agents, self._runner.env
    weights = agents.init(key)
    weights["world"]["statistics"] = statistics
    replay = Replay(Steps.zeros(agents.spec, self._config.replay.capacity), jnp.int32(0))
    state = {"weights": weights, "optimizer": fresh_optimizer(agents, weights)}
    if env.compiles:
      game = games.begin(env, steps.episodes[-1] + 1, jax.random.fold_in(key, 1))
      state["play"] = {"game": game, "past": agents.no_past()}
    return state | {"replay": replay.add(steps)}

  def _abstract_state(self) -> Tree:
    """Adam's moments are split as the weights are, and the replay by time."""
    weights = self._agents.abstract_weights(self._mesh)
    steps = Steps.zeros(self._agents.spec, 1)
    statistics = weights["world"]["statistics"]
    state = self._replicated(jax.eval_shape(self._fresh, jax.random.key(0), steps, statistics))
    kept = state["optimizer"]
    for name, own in (("world", weights["world"]["params"]), ("agents", weights["agents"])):
      kept[name] = optax.ScaleByAdamState(kept[name].count, own, own)
    kept["slow_critic"] = weights["agents"]["critic"]
    replay = state["replay"].replace(steps=abstract_batch(self._mesh, state["replay"].steps))
    return state | {"weights": weights, "replay": replay}

  def _replicated(self, tree: Tree) -> Tree:
    whole = sharding(self._mesh, (), ())
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole), tree)


def _plain(key: jax.Array) -> np.ndarray:
  """A key that is on no device, so that it suits any mesh."""
  return np.asarray(jax.random.key_data(key))
