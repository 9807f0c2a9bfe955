"""A reconstruction loss for images, under which the latent keeps small moving objects.

Under a squared error, a ball of a few pixels is worth so little that the latent drops it, and a
rough guess of its place earns next to nothing. A cross-entropy rewards every halving of the area
that it may be in. Each pixel is also weighted by how unusual its value is at that place.

Images here are [..., H, W, C], with values from 0 to 1.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

_RARE_WEIGHT = 60.0  # Of a pixel that turns from black to white where nothing had ever changed.
_RARE = 0.02  # A pixel with this mean deviation gets half of that weight.


def frame_statistics(frames: np.ndarray) -> dict[str, np.ndarray]:
  """Returns each pixel's mean and mean absolute deviation over uint8 frames [T, H, W, C]."""
  mean = frames.mean(0, np.float32)
  deviation = sum(np.abs(frame - mean) for frame in frames) / len(frames)
  return {"mean_frame": mean / 255, "frame_deviation": deviation / 255}


def pixel_logits(decoded: jax.Array, mean_frame: jax.Array) -> jax.Array:
  """Returns the logits of an image, such that a decoder's output of zero draws the mean frame."""
  return decoded + jax.scipy.special.logit(jnp.clip(mean_frame, _RARE, 1 - _RARE))


def weighted_cross_entropy(
  logits: jax.Array, images: jax.Array, mean_frame: jax.Array, deviation: jax.Array
) -> jax.Array:
  """Returns each pixel's binary cross-entropy, weighted up where its value is rare."""
  rarity = jnp.abs(images - mean_frame) / (1 + deviation / _RARE)
  return (1 + _RARE_WEIGHT * rarity) * optax.sigmoid_binary_cross_entropy(logits, images)
