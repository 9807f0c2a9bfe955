"""Evaluates a saved team by playing new episodes."""

import contextlib
from typing import Any

import jax

from rl4reason.matwm import evaluation
from rl4reason.matwm.config import EnvConfig
from rl4reason.matwm.envs import is_named, make_env
from rl4reason.matwm.games import EnvRunner
from rl4reason.matwm.team import KIND, load_team
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import PathLike
from rl4reason.workdirs.checkpoints import Which
from rl4reason.workdirs.workdir import Workdir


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
