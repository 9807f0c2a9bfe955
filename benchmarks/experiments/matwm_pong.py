"""MATWM on Cooperative Pong's pixels: its losses, and whether its latent holds paddles and ball."""

import contextlib
import itertools
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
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
_UPDATES = flags.DEFINE_integer("updates", 6000, "Of the encoder and decoder alone, after the run.")
_FRAMES, _HELD_OUT, _BATCH, _SHOWN = 6000, 500, 16, 8
# Of the 64 columns. A ball beside a paddle counts as paddle.
_REGIONS = {"left_paddle": slice(0, 3), "ball": slice(4, 47), "right_paddle": slice(48, 64)}


def _frames(runner: games.EnvRunner, count: int, seed: int) -> np.ndarray:
  played = itertools.islice(runner.play(games.at_random, jax.random.key(seed)), count)
  return np.stack([turn.step.observations[0] for _, turn in played])


def _redrawn(world: World, frames: jax.Array, key: jax.Array | None) -> tuple[jax.Array, jax.Array]:
  """The frames from their latents, and the latents' entropy."""
  probs = world.posterior(frames)
  return world.decode(sample_latent(probs, key)), -(probs * jnp.log(probs)).sum() / len(frames)


def _trained_alone(world: World, statistics: Any, frames: np.ndarray) -> Any:
  """From new weights. Plain squared error spends every latent on the large paddle, for good.

  So a seldom lit pixel counts for more, and a bonus for entropy keeps latents free at first.
  """
  updates, rarity = _UPDATES.value, 1 / (frames.mean(0, np.float32) + 2.55)
  adam = optax.adam(optax.linear_schedule(1e-3, 0, updates // 3, 2 * updates // 3), b2=0.99)
  bonus = optax.linear_schedule(3, 0, updates // 2)

  @jax.jit
  def step(params: Any, moments: Any, batch: jax.Array, number: jax.Array) -> tuple[Any, Any]:
    def loss(params: Any) -> jax.Array:
      variables = {"params": params, "statistics": statistics}
      found: Any = world.apply(variables, batch, jax.random.key(number), method=_redrawn)
      errors = (1 + batch * rarity) * ((found[0] - batch) / 255) ** 2
      return errors.sum() / len(batch) - bonus(number) * found[1]

    steps, moments = adam.update(jax.grad(loss)(params), moments)
    return optax.apply_updates(params, steps), moments

  params = nn.meta.unbox(world.init(jax.random.key(0), frames[:1], None, method=_redrawn)["params"])
  rng, state = np.random.default_rng(0), (params, adam.init(params))
  for number in range(updates):
    state = step(*state, rng.choice(frames, _BATCH), number)
  return {"params": state[0], "statistics": statistics}


def _likeness(real: np.ndarray, drawn: np.ndarray) -> dict[str, float]:
  """Intersection over union of the pixels that are more than half lit, and the ball's place."""
  a, b = (x.mean(-1) > 127 for x in (real, drawn))
  metrics = {name: (a & b)[..., x].sum() / (a | b)[..., x].sum() for name, x in _REGIONS.items()}
  fields = [x.mean(-1)[..., _REGIONS["ball"]] for x in (real, drawn)]
  true, found = (np.unravel_index(x.reshape(len(x), -1).argmax(1), x.shape[1:]) for x in fields)
  is_near = np.abs(np.subtract(true, found)).max(0) <= 2
  metrics["ball_within_2_pixels"] = is_near[fields[0].max((1, 2)) > 127].mean()
  return {name: round(float(x), 3) for name, x in metrics.items()}


def _draw(rows: list[np.ndarray]) -> None:
  shown = np.clip(np.stack(rows)[:, :: _HELD_OUT // _SHOWN][:, :_SHOWN], 0, 255).astype(np.uint8)
  framed = np.pad(shown, [(0, 0)] * 2 + [(1, 1)] * 2 + [(0, 0)], constant_values=110)
  sheet = np.vstack([np.hstack(list(row)) for row in framed])
  Image.fromarray(sheet.repeat(2, 0).repeat(2, 1)).save(RESULTS / "matwm_pong.png")


def main(_: list[str]) -> None:
  configure_process()
  config: Any = rl4reason.load_config("matwm_pong", rl4reason.MatwmConfig)
  results = rl4reason.train(config, workdir := Path(_WORKDIR.value))
  rows = read_rows(workdir / "metrics.jsonl")
  losses = {name: [x, rows[-1][name]] for name, x in rows[0].items() if name.startswith("loss")}

  with contextlib.closing(make_env(config.env)) as env:
    frames, held_out = (_frames(games.EnvRunner(env), *x) for x in ((_FRAMES, 0), (_HELD_OUT, 1)))
  world, variables = World(config.world, env.spec), rl4reason.load_team(workdir).weights["world"]
  alone = _trained_alone(world, variables["statistics"], frames)
  guesses: dict[str, Any] = {"mean_frame": np.broadcast_to(frames.mean(0), held_out.shape)}
  for name, weights in (("after_the_run", variables), ("trained_alone", alone)):
    guesses[name] = world.apply(weights, held_out, None, method=_redrawn)[0]
  real, *drawn = (np.reshape(x, (-1, *env.spec.observation)) for x in (held_out, *guesses.values()))
  _draw([real, *drawn[1:]])
  overlaps = {name: _likeness(real, x) for name, x in zip(guesses, drawn, strict=True)}
  metrics = {"first_and_last_step": losses, "overlap": overlaps, "return": results["return"]}
  record("matwm_pong", "make bench-matwm-pong", metrics)


if __name__ == "__main__":
  app.run(main)
