"""How well a team plays, in episodes that are never trained on."""

import contextlib
import dataclasses
import math
from typing import Any

import jax
import numpy as np

from rl4reason.devices.mesh import Tree
from rl4reason.evaluation.estimators import bootstrap
from rl4reason.matwm import games
from rl4reason.matwm.agents import Agents, Chooser
from rl4reason.matwm.config import EnvConfig
from rl4reason.matwm.envs import is_named, make_env
from rl4reason.matwm.games import EnvRunner, Game, Turn
from rl4reason.matwm.replay import Steps
from rl4reason.matwm.team import KIND, load_team
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import PathLike
from rl4reason.workdirs.checkpoints import Which
from rl4reason.workdirs.workdir import Workdir

_STEPS_KEPT, _FRAMES_KEPT = 2000, 300
_Z = 1.96


@dataclasses.dataclass(frozen=True)
class EvalEpisodes:
  """The record of some evaluation episodes."""

  endings: Turn  # The last turn of each episode, stacked.
  steps: Steps  # The first few thousand.
  frames: list[np.ndarray]  # Of the first few episodes, if asked for.


class Evaluator:
  """Plays on one device, with a copy of the weights."""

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
    played = Evaluator(team.networks, EnvRunner(game)).play(
      team.weights, episodes or stored["evaluation"]["final_episodes"], jax.random.key(seed)
    )
    return scores(played.endings, game.spec.has_wins)
