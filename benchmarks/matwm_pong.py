"""MATWM on Cooperative Pong's pixels: its losses, and whether its latent holds paddles and ball."""

import contextlib
import functools
import itertools
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from absl import app, flags
from PIL import Image

import rl4reason
from benchmarks.record import RESULTS, record
from rl4reason.runtime.metrics import read_rows
from rl4reason.runtime.process import configure_process
from rl4reason.world_model import games
from rl4reason.world_model.distributions import sample_latent
from rl4reason.world_model.envs import make_env
from rl4reason.world_model.world import World

_WORKDIR = flags.DEFINE_string("workdir", "runs/pong", "Keeps the run, so that it can resume.")
_UPDATES = flags.DEFINE_integer("updates", 3000, "Of the encoder and decoder alone, after the run.")
_FRAMES, _HELD_OUT, _BATCH, _SHOWN = 6000, 500, 32, 8
# Of the 64 columns. A ball beside a paddle counts as paddle.
_REGIONS = {"left_paddle": slice(0, 3), "ball": slice(4, 47), "right_paddle": slice(48, 64)}


def _frames(table: games.Table, count: int, seed: int) -> np.ndarray:
  played = itertools.islice(table.play(games.at_random, jax.random.key(seed)), count)
  return np.stack([turn.step.observations[0] for _, turn in played])


def _redrawn(world: World, frames: jax.Array, key: jax.Array | None) -> jax.Array:
  return world.decode(sample_latent(world.posterior(frames), key))


def _trained_alone(redraw: Any, variables: Any, frames: np.ndarray) -> Any:
  adam = optax.adam(optax.linear_schedule(2e-3, 0, _UPDATES.value))

  @jax.jit
  def step(params: Any, moments: Any, batch: jax.Array, number: jax.Array) -> tuple[Any, Any]:
    def error(params: Any) -> jax.Array:
      drawn = redraw(variables | {"params": params}, batch, jax.random.key(number))
      return (((drawn - batch) / 255) ** 2).sum() / len(batch)

    steps, moments = adam.update(jax.grad(error)(params), moments)
    return optax.apply_updates(params, steps), moments

  rng, state = np.random.default_rng(0), (variables["params"], adam.init(variables["params"]))
  for number in range(_UPDATES.value):
    state = step(*state, rng.choice(frames, _BATCH), number)
  return variables | {"params": state[0]}


def _overlaps(real: np.ndarray, drawn: np.ndarray) -> dict[str, float]:
  """Intersection over union of the pixels that are more than half lit."""
  a, b = (x.mean(-1) > 127 for x in (real, drawn))
  return {
    name: round(float((a & b)[..., x].sum() / (a | b)[..., x].sum()), 3)
    for name, x in _REGIONS.items()
  }


def _draw(rows: list[np.ndarray]) -> None:
  shown = np.clip(np.stack(rows)[:, :: _HELD_OUT // _SHOWN][:, :_SHOWN], 0, 255).astype(np.uint8)
  framed = np.pad(shown, [(0, 0)] * 2 + [(1, 1)] * 2 + [(0, 0)], constant_values=110)
  sheet = np.vstack([np.hstack(list(row)) for row in framed])
  Image.fromarray(sheet.repeat(2, 0).repeat(2, 1)).save(RESULTS / "matwm_pong.png")


def main(_: list[str]) -> None:
  configure_process()
  config: Any = rl4reason.load_config("matwm_pong")
  results = rl4reason.train(config, workdir := Path(_WORKDIR.value))
  rows = read_rows(workdir / "metrics.jsonl")
  losses = {name: [x, rows[-1][name]] for name, x in rows[0].items() if name.startswith("loss")}

  with contextlib.closing(make_env(config.env)) as env:
    frames, held_out = (_frames(games.Table(env), *x) for x in ((_FRAMES, 0), (_HELD_OUT, 1)))
  redraw = functools.partial(World(config.world, env.spec).apply, method=_redrawn)
  variables = rl4reason.load_team(workdir)._weights["world"]
  guesses: dict[str, Any] = {
    "mean_frame": np.broadcast_to(frames.mean(0), held_out.shape),
    "after_the_run": redraw(variables, held_out, None),
    "trained_alone": redraw(_trained_alone(redraw, variables, frames), held_out, None),
  }
  real, *drawn = (np.reshape(x, (-1, *env.spec.observation)) for x in (held_out, *guesses.values()))
  _draw([real, *drawn[1:]])
  overlaps = {name: _overlaps(real, x) for name, x in zip(guesses, drawn, strict=True)}
  figures = {"first_and_last_step": losses, "overlap": overlaps, "return": results["return"]}
  record("matwm_pong", "make bench-matwm-pong", figures)


if __name__ == "__main__":
  app.run(main)
