"""Trains MATWM on Cooperative Pong, and measures where its imagined frames put the ball."""

import contextlib
import itertools
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import app, flags, logging
from PIL import Image

import rl4reason
from benchmarks.record import RESULTS, record
from rl4reason.evaluation.estimators import bootstrap
from rl4reason.matwm import games
from rl4reason.matwm.envs import make_env
from rl4reason.runtime.process import configure_process
from rl4reason.workdirs.jsonl import read_rows

_WORKDIR = flags.DEFINE_string("workdir", "runs/pong", "Keeps the run, so that it can resume.")
_SEED = 2  # Seeds 0 and 1 were for tuning.
_TEST_STEPS, _AHEAD, _SHOWN = 3000, 5, 10
# The columns of each object, out of 64. A ball beside a paddle cannot be told from the paddle.
_BALL, _PADDLES = slice(4, 47), {"left": slice(0, 3), "right": slice(48, 64)}
_LIT = 127


def _play(team: rl4reason.Team, config: rl4reason.MatwmConfig) -> tuple[np.ndarray, ...]:
  """Plays new episodes, and returns what the first agent saw and imagined at each step.

  Returns:
    The real frames [T, 64, 64], the frames that it imagined 1 to 5 steps after each of them
    [T, 5, 64, 64], and each step's episode [T].
  """
  real, imagined, agent = list[np.ndarray](), list[np.ndarray](), team.agents[0]

  def player(game: games.Game, _: jax.Array) -> list[int]:
    if game.length == 0:
      team.reset()
    seen = dict(zip(team.agents, game.outcome.observations.reshape(-1, 64, 64, 3), strict=True))
    real.append(seen[agent].mean(-1))
    imagined.append(team.imagine(seen, _AHEAD, seed=len(real)).observations[agent].mean(-1))
    return list(team.act(seen).values())

  with contextlib.closing(make_env(config.env)) as env:
    turns = games.EnvRunner(env).play(player, jax.random.key(1000 + _SEED))
    episodes = [turn.step.episodes for _, turn in itertools.islice(turns, _TEST_STEPS)]
  return np.stack(real), np.stack(imagined), np.stack(episodes)


def _ball_positions(frames: np.ndarray) -> np.ndarray:
  """Returns the row and column [T, 2] of each frame's brightest pixel between the paddles."""
  field = frames[..., _BALL]
  return np.stack(np.unravel_index(field.reshape(len(field), -1).argmax(1), field.shape[1:]), -1)


def _starts(real: np.ndarray, episodes: np.ndarray, ahead: int) -> np.ndarray:
  """Returns the steps at which the ball shows, as it does `ahead` steps later in that episode."""
  shows = real[..., _BALL].max((1, 2)) > _LIT
  return np.flatnonzero(shows[:-ahead] & shows[ahead:] & (episodes[:-ahead] == episodes[ahead:]))


def _errors(
  real: np.ndarray, imagined: np.ndarray, episodes: np.ndarray, ahead: int
) -> dict[str, Any]:
  """Compares two guesses of the frame `ahead` steps on: the imagined one, and the present one."""
  starts = _starts(real, episodes, ahead)
  later, found, distances = real[starts + ahead], dict[str, Any](frames=len(starts)), {}
  for name, guess in {"imagined": imagined[starts, ahead - 1], "repeated": real[starts]}.items():
    distances[name] = np.linalg.norm(_ball_positions(guess) - _ball_positions(later), axis=-1)
    both, either = (guess > _LIT) & (later > _LIT), (guess > _LIT) | (later > _LIT)
    found[name] = {
      "mean_ball_distance": round(distances[name].mean(), 2),
      "median_ball_distance": round(np.median(distances[name]), 2),
      "paddle_overlap": {
        side: round(both[..., x].sum() / either[..., x].sum(), 2) for side, x in _PADDLES.items()
      },
    }
  gains = distances["repeated"] - distances["imagined"]
  means = bootstrap(gains[:, None], list(map(str, episodes[starts])), seed=0)
  gain = np.round([gains.mean(), *np.percentile(means, [2.5, 97.5])], 2).tolist()
  return found | {"pixels_nearer": gain, "share_nearer": round((gains > 0).mean(), 3)}


def _draw(real: np.ndarray, imagined: np.ndarray, episodes: np.ndarray) -> None:
  starts = _starts(real, episodes, _AHEAD)
  starts = starts[np.linspace(0, len(starts), _SHOWN + 2, dtype=int)[1:-1]]
  shown = np.stack([real[starts], real[starts + _AHEAD], imagined[starts, -1]]).astype(np.uint8)
  framed = np.pad(shown, [(0, 0)] * 2 + [(1, 1)] * 2, constant_values=110)
  sheet = np.vstack([np.hstack(list(row)) for row in framed])
  Image.fromarray(sheet.repeat(2, 0).repeat(2, 1)).save(RESULTS / "matwm_pong.png")


def main(_: list[str]) -> None:
  configure_process()
  logging.set_verbosity(logging.WARNING)
  config, workdir = rl4reason.load_config("matwm_pong", rl4reason.MatwmConfig), Path(_WORKDIR.value)
  config.seed = _SEED
  results = rl4reason.train(config, workdir)
  real, imagined, episodes = _play(rl4reason.load_team(workdir, greedy=False), config)
  _draw(real, imagined, episodes)
  seconds = sum(row["seconds"] for row in read_rows(workdir / "metrics.jsonl"))
  figures = {name: results[name] for name in ("env_steps", "episodes", "return", "length")}
  figures["training_minutes"] = round(seconds / 60, 1)
  figures["test_episodes"] = len(set(episodes))
  figures["steps_ahead"] = {x: _errors(real, imagined, episodes, x) for x in (1, _AHEAD)}
  record("matwm_pong", "make bench-matwm-pong", figures)


if __name__ == "__main__":
  app.run(main)
