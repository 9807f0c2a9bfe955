"""How well a team plays, and how well its world model predicts, on episodes never trained on."""

import contextlib
import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np

from rl4reason.devices.compiling import Compiled
from rl4reason.devices.mesh import Tree
from rl4reason.evaluation.estimators import bootstrap
from rl4reason.matwm import evaluation, games
from rl4reason.matwm.agents import Agents, Chooser
from rl4reason.matwm.config import EnvConfig
from rl4reason.matwm.envs import is_named, make_env
from rl4reason.matwm.games import EnvRunner, Game, Turn
from rl4reason.matwm.imagination import imagine, method_of
from rl4reason.matwm.replay import Replay, Steps, Windows
from rl4reason.matwm.team import KIND, load_team
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import PathLike
from rl4reason.workdirs.checkpoints import Which
from rl4reason.workdirs.workdir import Workdir

_STEPS_KEPT, _FRAMES_KEPT, _WINDOWS = 2000, 300, {False: 512, True: 32}
_Z = 1.96


@dataclasses.dataclass(frozen=True)
class EvalEpisodes:
  """The record of some evaluation episodes."""

  endings: Turn  # The last turn of each episode, stacked.
  steps: Steps  # The first few thousand.
  frames: list[np.ndarray]  # Of the first few episodes, if asked for.


@dataclasses.dataclass(frozen=True)
class Forecast:
  """B stretches of H + 1 steps. After the first, the world model is told only the actions."""

  real: np.ndarray  # [H + 1, B, F]
  imagined: np.ndarray
  valid: np.ndarray  # [H + 1, B]: still the same episode.
  guesses: np.ndarray | None  # [B, N - 1], of the teammates' actions at the first step
  windows: Windows  # The stretches, after their context.

  def errors(self) -> dict[str, list[float]]:
    """Returns the mean squared errors 1, 2, ... steps ahead, as far as any episode lasted."""
    ahead = [t for t in range(1, len(self.real)) if self.valid[t].any()]
    guesses = {"imagined": self.imagined, "repeated": self.real[:1].repeat(len(self.real), 0)}
    return {
      name: [float(np.square(x[t] - self.real[t])[self.valid[t]].mean()) for t in ahead]
      for name, x in guesses.items()
    }


class Evaluator:
  """Plays and predicts on one device, with a copy of the weights."""

  def __init__(self, agents: Agents, runner: EnvRunner) -> None:
    self._agents, self._runner, self._choose = agents, runner, Chooser(agents)

  def play(self, weights: Tree, episodes: int, key: jax.Array, film: bool = False) -> EvalEpisodes:
    """Plays new episodes. With `film`, the first few are also drawn."""
    greedy = self._agents.config.evaluation.greedy
    endings, steps, frames = list[Turn](), list[Steps](), list[Any]()

    def shoot(game: Game) -> None:
      if film and len(endings) < 5 and len(frames) < _FRAMES_KEPT:
        frames.append(self._runner.env.render(game.state))

    def player(game: Game, key: jax.Array) -> jax.Array:
      shoot(game)
      return self._choose(weights, *game.view(), None if greedy else key)

    for game, turn in self._runner.play(player, key):
      steps += [turn.step] if len(steps) < _STEPS_KEPT else []
      if turn.over:
        shoot(game)
        endings.append(turn.replace(step=None))
        if len(endings) == episodes:
          break
    pictures = [frame for frame in frames if frame is not None]
    return EvalEpisodes(games.stacked(endings), games.stacked(steps), pictures)

  def forecast(self, weights: Tree, steps: Steps, key: jax.Array) -> Forecast | None:
    """Imagines from evenly spread places in `steps`, or returns None if they are too few."""
    spec, imagination = self._agents.spec, self._agents.config.imagination
    length = imagination.context + 1 + imagination.horizon
    if (places := len(steps.actions) - length + 1) < 1:
      return None
    rows = min(_WINDOWS[spec.is_image], places * spec.size)
    starts, agents = np.arange(rows) * places // rows, np.arange(rows) % spec.size
    windows = Replay(steps, 0).windows(starts, agents, length)
    imagined, guesses = jax.device_get(Compiled(self._forecast)(weights["world"], windows, key))
    later = jax.device_get(_part(windows, slice(imagination.context, None)))
    real = later.observations.swapaxes(0, 1).astype(np.float32)
    return Forecast(real, imagined, (later.episodes == later.episodes[:, :1]).T, guesses, later)

  def _forecast(self, variables: Tree, windows: Windows, key: jax.Array) -> tuple[Any, Any]:
    world, config = self._agents.world, self._agents.config
    context = config.imagination.context

    def as_played(states: Any, legal: Any, number: jax.Array, key: Any) -> jax.Array:
      return windows.actions[:, context + number]

    past = _part(windows, slice(context + 1))
    states = imagine(world, variables, as_played, past, config.imagination.horizon, key).states
    imagined = method_of(world, variables, "decode", world.latents_in(states))
    return imagined, world.teammate_guesses(states[0])


def scores(endings: Turn, has_wins: bool) -> dict[str, Any]:
  """Returns the mean return, length and win rate of some episodes, with 95% intervals."""
  returns, count = endings.earned.astype(float), len(endings.earned)
  means = bootstrap(returns[:, None], list(map(str, range(count))), seed=0)
  found = {"episodes": count, "length": float(endings.length.mean()), "return": returns.mean()}
  intervals = {"return": np.percentile(means, [2.5, 97.5]).tolist()}
  if has_wins:
    intervals["win_rate"] = wilson(int(endings.won.sum()), count)
  return found | {"win_rate": endings.won.mean() if has_wins else None, "intervals": intervals}


def wilson(wins: int, games: int) -> list[float]:
  """Returns Wilson's 95% interval, which unlike a bootstrap has a width at 0% and 100%."""
  centre = (wins + _Z**2 / 2) / (games + _Z**2)
  half = _Z * math.sqrt(wins * (games - wins) / games + _Z**2 / 4) / (games + _Z**2)
  return [max(0, centre - half), min(1, centre + half)]


def prediction_metrics(forecast: Forecast) -> dict[str, Any]:
  """Returns the model's errors, each beside that of a guess that needs no model."""
  found: dict[str, Any] = {"prediction_error": forecast.errors()}
  if forecast.guesses is not None:
    taken, who = forecast.windows.teammates[:, 0], forecast.windows.agents
    # Each teammate's own commonest action, found in hindsight.
    counts = [np.bincount(x).max() for agent in set(who) for x in taken[who == agent].T]
    found["teammate_accuracy"] = {
      "predicted": float((forecast.guesses == taken).mean()),
      "commonest": float(sum(counts) / taken.size),
    }
  return found


def _part(windows: Windows, steps: slice) -> Windows:
  cut = functools.partial(jax.tree.map, lambda x: x[:, steps])
  return cut(windows.replace(agents=None)).replace(agents=windows.agents)


def evaluate_team(
  workdir: PathLike,
  *,
  episodes: int | None = None,
  seed: int = 0,
  greedy: bool | None = None,
  checkpoint: Which = "latest",
  env: EnvConfig | None = None,
) -> dict[str, Any]:
  """Plays a saved team, and returns its mean return and win rate with 95% intervals.

  Args:
    workdir: the folder of a MATWM run.
    episodes: how many to play. None is the run's `evaluation.final_episodes`.
    seed: chooses the episodes.
    greedy: whether the agents take their likeliest actions. None is the run's `evaluation.greedy`.
    checkpoint: "latest", or the step of a checkpoint that was kept.
    env: a config's `env`. None is the run's own, which must then have been given by name.
  """
  if episodes is not None and episodes < 1:
    raise UserError(f"A team plays at least 1 episode, not {episodes}.")
  stored = Workdir(workdir).read_config(KIND)
  env = env or EnvConfig(**{key: x for key, x in stored["env"].items() if key != "class"})
  if not callable(env.name) and not is_named(env.name):
    raise UserError(
      f"The environment of {workdir} was made by your own code, which is not stored. "
      "Give its config too, as with `eval --config`."
    )
  team = load_team(workdir, checkpoint=checkpoint)
  played_as = team.networks.config.evaluation
  played_as.greedy = stored["evaluation"]["greedy"] if greedy is None else greedy
  with contextlib.closing(make_env(env)) as game:
    if not game.spec.fits(team.networks.spec):
      raise UserError(f"The team was trained on {team.networks.spec}, not on {game.spec}.")
    played = evaluation.Evaluator(team.networks, EnvRunner(game)).play(
      team.weights, episodes or stored["evaluation"]["final_episodes"], jax.random.key(seed)
    )
    return evaluation.scores(played.endings, game.spec.has_wins)
