import dataclasses

import jax
import numpy as np
import pytest

from rl4reason.matwm import world
from rl4reason.matwm.agents import Agents
from rl4reason.matwm.envs.interface import Spec
from rl4reason.matwm.imagination import method_of
from rl4reason.matwm.replay import Replay, Steps
from rl4reason.matwm.world import statistics_of
from tests import teams

SPEC, KEY = Spec(("a",), (16, 16, 1), (2,)), jax.random.key(0)


def frames_of_a_ball_and_a_paddle():
  """The ball is one pixel anywhere on the left. The paddle fills either half of the right."""
  frames = np.zeros((128, 16, 16, 1), np.uint8)
  frames[np.arange(128), np.arange(128) // 8, np.arange(128) % 8] = 255
  frames[::2, :8, 12:] = frames[1::2, 8:, 12:] = 255
  return frames


@pytest.mark.parametrize("inverted", [False, True])
def test_a_ball_of_one_pixel_outweighs_a_paddle_of_32_on_any_background(inverted):
  frames = frames_of_a_ball_and_a_paddle()
  frames = 255 - frames if inverted else frames
  mean, deviation = world.frame_statistics(frames).values()
  errors = world.weighted_cross_entropy(
    world.pixel_logits(0, mean), frames[0] / 255, mean, deviation
  )
  assert errors[0, 0, 0] > errors[:, 12:].sum() > 64 * np.log(2)


def test_the_world_model_trains_on_that_loss_and_decodes_to_pixels():
  changes = {"pixel_loss": "weighted_cross_entropy", "latent_entropy": 0.5, "channels": 2}
  config = teams.config(**{f"world__{k}": x for k, x in changes.items()})
  agents, frames = Agents(config, SPEC), frames_of_a_ball_and_a_paddle()
  # With all weights at zero, the posterior is uniform and the decoder draws the mean frame.
  shapes = jax.eval_shape(agents.init, KEY)["world"]
  variables = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
  variables["statistics"] = statistics_of(frames.reshape(128, -1), SPEC, config.world)
  assert jax.tree.map(np.shape, variables) == jax.tree.map(np.shape, shapes)
  steps = Steps.zeros(SPEC, 2).replace(observations=frames[:2].reshape(2, 1, -1))
  batch = Replay(steps, 2).windows(np.zeros(1, int), np.zeros(1, int), 2)

  def losses(world):
    return jax.jit(lambda: method_of(world, variables, "losses", batch, KEY))()

  total, terms = losses(agents.world)
  without, _ = losses(
    agents.world.clone(config=dataclasses.replace(config.world, latent_entropy=0))
  )
  assert without - total == pytest.approx(0.5 * 4 * np.log(8), rel=1e-3)
  mean, deviation = world.frame_statistics(frames).values()
  logits = world.pixel_logits(0, mean)
  expected = world.weighted_cross_entropy(logits, frames[:2] / 255, mean, deviation).sum() / 2
  assert terms["reconstruction"] == pytest.approx(float(expected), rel=1e-4)
  drawn = jax.jit(lambda: method_of(agents.world, variables, "decode", np.zeros((1, 32), "f")))()
  np.testing.assert_allclose(drawn[0], frames.mean(0).ravel(), atol=0.02 * 255 + 1e-3)
