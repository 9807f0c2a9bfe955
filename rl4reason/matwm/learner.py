"""MATWM's compiled steps: playing, updating the world model, and updating the agents."""

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from rl4reason.devices.compiling import Compiled
from rl4reason.devices.mesh import Tree, abstract_batch, make_mesh, sharding, shardings_of
from rl4reason.matwm import games, update
from rl4reason.matwm.agents import Agents, Chooser
from rl4reason.matwm.config import MatwmConfig, check, check_for_team
from rl4reason.matwm.envs import make_env
from rl4reason.matwm.envs.interface import Env
from rl4reason.matwm.games import EnvRunner, Game, Turn
from rl4reason.matwm.replay import Replay, Steps
from rl4reason.matwm.team import Team
from rl4reason.matwm.update import Metrics, TeamState
from rl4reason.matwm.world import statistics_of

_HEADROOM = 4  # A trained team may earn several times as much as a random one.

_log = logging.getLogger(__name__)


def fitted_bin_limit(config: MatwmConfig, steps: Steps) -> float:
  """Returns `world.bin_limit`, or a wider limit if the returns of random play do not fit in it."""
  rewards = config.env.reward_scale * np.asarray(steps.rewards, float)
  discounts = config.actor_critic.discount * np.asarray(steps.continues)
  value, largest = np.zeros(rewards.shape[1]), np.abs(rewards).max()
  # After a time limit, the next episode stands in for the rest of the one that was cut short.
  for reward, discount in zip(rewards[::-1], discounts[::-1], strict=True):
    value = reward + discount * value
    largest = max(largest, np.abs(value).max())
  if math.log1p(largest) <= config.world.bin_limit:
    return config.world.bin_limit
  limit = math.ceil(10 * math.log1p(_HEADROOM * largest)) / 10
  _log.info("Values reach %.3g in random play, so the bins' limit is %g.", largest, limit)
  return limit


def make_team_learner(config: MatwmConfig) -> "TeamLearner":
  """Makes the config's environment, plays its random steps, and returns MATWM's learner."""
  check(config)
  return TeamLearner(config, make_env(config.env), make_mesh(config.mesh))


class TeamLearner:
  """Holds MATWM's networks and compiled steps. Each step takes a `TeamState`, and returns the next.

  A step donates its state, which cannot be used again. An environment that is not written in JAX
  keeps its episode to itself, so a learner plays one such run at a time.
  """

  def __init__(
    self, config: MatwmConfig, env: Env, mesh: Mesh, bin_limit: float | None = None
  ) -> None:
    """Builds the networks. Without a `bin_limit`, random play decides the range of the bins."""
    check_for_team(config, env.spec.size)
    self._config, self._mesh, self.runner = config, mesh, EnvRunner(env)
    start_key, self._key, *_ = run_keys(config)
    self._random_key, self._init_key = jax.random.split(start_key)
    self.bin_limit = bin_limit or fitted_bin_limit(config, self._random_steps)
    world = dataclasses.replace(config.world, bin_limit=self.bin_limit)
    self.agents = Agents(dataclasses.replace(config, world=world), env.spec)
    self.abstract_state = self._abstract_state()
    self._turns: Iterator[tuple[Game, Turn]] | None = None
    self._acting_weights: Tree = None

    self._play = self._compile(self._play_in_jax if env.compiles else self._store)
    self._world_model_step = self._compile(self._update_world_model)
    self._actor_critic_step = self._compile(self._update_actor_critic)
    self._train_step = self._compile(self._all_rounds if env.compiles else self._store_and_update)

  @property
  def world_model(self) -> nn.Module:
    """The Linen module whose variables are `state.weights["world"]`."""
    return self.agents.world

  @property
  def actor(self) -> nn.Module:
    """The Linen module whose parameters are `state.weights["agents"]["actor"]`."""
    return self.agents.actor_critic.actor

  @property
  def critic(self) -> nn.Module:
    """The Linen module whose parameters are `state.weights["agents"]["critic"]`."""
    return self.agents.actor_critic.critic

  def init(self) -> TeamState:
    """Returns new weights from the config's seed, with a replay of random play."""
    steps = self._random_steps
    statistics = statistics_of(np.asarray(steps.observations), self.agents.spec, self._config.world)
    new_state = Compiled(self._new_state, out_shardings=shardings_of(self.abstract_state))
    self._turns = None
    return new_state(_key_data(self._init_key), steps, statistics)

  def keys(self, step: int) -> list[jax.Array]:
    """Returns the key that `train` uses for each round of playing and updating in a step."""
    return list(jax.random.split(self._step_keys(step)[0], self._rounds))

  def play(self, state: TeamState, key: jax.Array, step: int = 0) -> tuple[TeamState, Tree]:
    """Plays `env_steps_per_update` steps, and adds them to the replay.

    Returns:
      The new state, and for the episodes that ended, arrays of their `return`, `length` and `won`.
    """
    if self.runner.env.compiles:
      state, turns = self._call(self._play, state, _key_data(key))
    else:
      steps, turns = self._play_in_python(state, step)
      state, _ = self._call(self._play, state, steps)
    return state, _ended_episodes(jax.device_get(turns))

  def world_model_step(
    self, state: TeamState, key: jax.Array, step: int = 0
  ) -> tuple[TeamState, Metrics]:
    """Updates the world model on replayed steps. `step` chooses the scheduled learning rate."""
    return self._call(self._world_model_step, state, self._rates(step), _key_data(key))

  def actor_critic_step(
    self, state: TeamState, key: jax.Array, step: int = 0
  ) -> tuple[TeamState, Metrics]:
    """Updates the actors and critics on imagined rollouts, and returns the state and metrics."""
    return self._call(self._actor_critic_step, state, self._rates(step), _key_data(key))

  def train_step(self, state: TeamState, step: int) -> tuple[TeamState, dict[str, float]]:
    """Calls `play` and both updates with each of `keys(step)`, in as few programs as it can.

    Returns:
      The new state, and the means of the updates' metrics and of the episodes that ended.
    """
    if self.runner.env.compiles:
      step_key = _key_data(self._step_keys(step)[0])
      state, found = self._call(self._train_step, state, self._rates(step), step_key)
      return state, self._means(*jax.device_get(found))
    turns, metrics = [], []
    for key in self.keys(step):
      steps, latest = self._play_in_python(state, step)
      state, found = self._call(self._train_step, state, self._rates(step), _key_data(key), steps)
      turns.append(latest)
      metrics.append(found)
    return state, self._means(games.stacked(turns), games.stacked(metrics))

  def team(self, state: TeamState, *, greedy: bool = True, seed: int = 0) -> Team:
    """Returns a team that plays and imagines with a copy of the state's weights."""
    whole = jax.device_put(state.weights, sharding(self._mesh, (), ()))
    return Team(self.agents, jax.device_put(jax.device_get(whole)), greedy, seed)

  def compile_train_step(self) -> Any:
    """Returns the executable of `train_step`'s program, from shapes alone."""
    given = [self._rates(0), _key_data(jax.random.key(0))]
    if not self.runner.env.compiles:
      given.append(Steps.zeros(self.agents.spec, self._config.env_steps_per_update))
    with jax.set_mesh(self._mesh):
      return self._train_step.ahead_of_time(self.abstract_state, *self._replicated(given))

  @property
  def _rounds(self) -> int:
    return self._config.env_steps_per_step // self._config.env_steps_per_update

  @functools.cached_property
  def _random_steps(self) -> Steps:
    played = self.runner.play(games.at_random, self._random_key)
    count = self._config.random_env_steps
    return games.stacked([turn.step for _, turn in itertools.islice(played, count)])

  def _compile(self, function: Callable[..., Any]) -> Compiled:
    outputs = shardings_of(self.abstract_state), sharding(self._mesh, (), ())
    return Compiled(function, fused_sums=True, donate_argnums=0, out_shardings=outputs)

  def _call(self, program: Compiled, *args: Any) -> Any:
    with jax.set_mesh(self._mesh):
      return program(*args)

  def _step_keys(self, step: int) -> Sequence[jax.Array]:
    """Returns the key of a step's rounds, and that of any episodes which are played from Python."""
    key = jax.random.fold_in(self._key, step)
    return [key] if self.runner.env.compiles else list(jax.random.split(key))

  def _update_keys(self, key: Any) -> jax.Array:
    """Returns a round's keys for the world model and for the agents."""
    if self.runner.env.compiles:
      key = jax.random.split(key, self._config.env_steps_per_update + 1)[0]
    return jax.random.split(key)

  def _update_world_model(self, state: TeamState, rates: Tree, key: Any) -> tuple[TeamState, Tree]:
    return update.world_model_step(self.agents, state, rates["world"], self._update_keys(key)[0])

  def _update_actor_critic(self, state: TeamState, rates: Tree, key: Any) -> tuple[TeamState, Tree]:
    return update.actor_critic_step(self.agents, state, rates["agents"], self._update_keys(key)[1])

  def _update_both(self, state: TeamState, rates: Tree, key: Any) -> tuple[TeamState, Metrics]:
    state, of_world = self._update_world_model(state, rates, key)
    state, of_agents = self._update_actor_critic(state, rates, key)
    return state, of_world | of_agents

  def _store(self, state: TeamState, steps: Steps) -> tuple[TeamState, None]:
    return state.replace(replay=state.replay.add(steps)), None

  def _store_and_update(
    self, state: TeamState, rates: Tree, key: Any, steps: Steps
  ) -> tuple[TeamState, Metrics]:
    return self._update_both(self._store(state, steps)[0], rates, key)

  def _all_rounds(self, state: TeamState, rates: Tree, key: Any) -> tuple[TeamState, Tree]:
    def one_round(state: TeamState, key: jax.Array) -> tuple[TeamState, tuple[Turn, Metrics]]:
      state, turns = self._play_in_jax(state, key)
      state, metrics = self._update_both(state, rates, key)
      return state, (turns, metrics)

    return jax.lax.scan(one_round, state, jax.random.split(key, self._rounds))

  def _play_in_jax(self, state: TeamState, key: Any) -> tuple[TeamState, Turn]:
    env = self.runner.env

    def one_turn(play: Tree, key: jax.Array) -> tuple[Tree, Turn]:
      begin_key, choice_key, move_key = jax.random.split(key, 3)
      game = games.ongoing(env, play["game"], begin_key)
      past, actions = self.agents.choose(state.weights, play["past"], *game.view(), choice_key)
      game, taken = games.move(env, game, actions, move_key)
      return {"game": game, "past": past}, taken

    keys = jax.random.split(key, self._config.env_steps_per_update + 1)[1:]
    play, turns = jax.lax.scan(one_turn, state.play, keys)
    return self._store(state.replace(play=play), turns.step)[0], turns.replace(step=None)

  def _play_in_python(self, state: TeamState, step: int) -> tuple[Steps, Turn]:
    """Plays one round. Such a game cannot be saved, so a resumed run begins a new episode."""
    self._acting_weights = state.weights
    if self._turns is None:
      episode, choose = int(state.replay.steps.episodes.max()) + 1, Chooser(self.agents)

      def player(game: Game, key: jax.Array) -> jax.Array:
        with jax.set_mesh(self._mesh):
          return choose(self._acting_weights, *game.view(), _key_data(key))

      self._turns = self.runner.play(player, self._step_keys(step)[1], episode)
    count = self._config.env_steps_per_update
    turns = games.stacked([turn for _, turn in itertools.islice(self._turns, count)])
    return turns.step, turns.replace(step=None)

  def _means(self, turns: Turn, metrics: Metrics) -> dict[str, float]:
    row = {name: float(x.mean()) for name, x in metrics.items()}
    norms = np.stack([metrics["grad_norm"], metrics["grad_norm_agents"]])
    row["skipped_updates"] = int((~np.isfinite(norms)).sum())
    if turns.over.any():
      episodes = {name: float(x.mean()) for name, x in _ended_episodes(turns).items()}
      won = episodes.pop("won")
      row |= episodes | ({"win_rate": won} if self.runner.env.spec.has_wins else {})
    return row

  def _rates(self, step: int) -> dict[str, np.float32]:
    parts: dict[str, Any] = {"world": self._config.world, "agents": self._config.actor_critic}
    return {name: np.float32(x.optimizer.rate_at(step)) for name, x in parts.items()}

  def _new_state(self, key: Any, steps: Steps, statistics: Tree) -> TeamState:
    agents, env = self.agents, self.runner.env
    weights = agents.init(key)
    weights["world"]["statistics"] = statistics
    replay = Replay(Steps.zeros(agents.spec, self._config.replay.capacity), jnp.int32(0))
    state = TeamState(weights, update.init_optimizer(agents, weights), replay.add(steps))
    if not env.compiles:
      return state
    game = games.begin(env, steps.episodes[-1] + 1, jax.random.fold_in(key, 1))
    return state.replace(play={"game": game, "past": agents.no_past()})

  def _abstract_state(self) -> TeamState:
    """Returns a state's shapes. Adam's moments are split as the weights are, the replay by time."""
    agents, env = self.agents, self.runner.env
    weights = agents.abstract_weights(self._mesh)
    kept = self._replicated(
      jax.eval_shape(functools.partial(update.init_optimizer, agents), weights)
    )
    for name, own in (("world", weights["world"]["params"]), ("agents", weights["agents"])):
      kept[name] = optax.ScaleByAdamState(kept[name].count, own, own)
    kept["slow_critic"] = weights["agents"]["critic"]
    steps = jax.eval_shape(lambda: Steps.zeros(agents.spec, self._config.replay.capacity))
    replay = Replay(abstract_batch(self._mesh, steps), self._replicated(np.int32(0)))
    if not env.compiles:
      return TeamState(weights, kept, replay)
    play = jax.eval_shape(
      lambda: {"game": games.begin(env, np.int32(0), jax.random.key(0)), "past": agents.no_past()}
    )
    return TeamState(weights, kept, replay, self._replicated(play))

  def _replicated(self, tree: Tree) -> Tree:
    whole = sharding(self._mesh, (), ())
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole), tree)


def run_keys(config: MatwmConfig) -> jax.Array:
  """Returns a run's keys: for its start, its steps, its evaluations, and its final evaluation."""
  return jax.random.split(jax.random.key(config.seed), 4)


def _ended_episodes(turns: Turn) -> dict[str, np.ndarray]:
  over = turns.over
  return {"return": turns.earned[over], "length": turns.length[over], "won": turns.won[over]}


def _key_data(key: jax.Array) -> np.ndarray:
  """Returns a key that is on no device, so that it suits any mesh."""
  return np.asarray(jax.random.key_data(key))
