"""The world model. It sees one agent's stream at a time, and is the same for all of them.

The reward r_t and the continuation c_t follow the action a_t; the legal actions belong to the
observation o_t. h_t has seen (z, a) up to t, so the policy at t gets h_{t-1}.

Under a squared error, a ball of a few pixels is worth so little that the latent drops it, and a
rough guess of its place earns next to nothing. A cross-entropy rewards every halving of the area
that it may be in. Each pixel is also weighted by how unusual its value is at that place.

Images here are [..., H, W, C], with values from 0 to 1.
"""

import functools
from typing import Any

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax

from rl4reason.matwm import distributions as dist
from rl4reason.matwm.config import WorldConfig
from rl4reason.matwm.envs.interface import Spec
from rl4reason.matwm.networks import MLP, ImageDecoder, ImageEncoder, Transformer, causal_within
from rl4reason.matwm.replay import Windows
from rl4reason.models.attention.cached import Pair

_RARE_WEIGHT = 60.0  # Of a pixel that turns from black to white where nothing had ever changed.
_RARE = 0.02  # A pixel with this mean deviation gets half of that weight.

_FREE_NATS = 1.0
_WEIGHTS = {"legal": 0.5, "dynamics": 0.5, "representation": 0.1}  # The other losses have 1.
_stop = jax.lax.stop_gradient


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


class Memory(flax.struct.PyTreeNode):
  """What B agents remember, with room for the steps that they will imagine."""

  dynamics: list[Pair]
  teammates: list[Pair]
  known: jax.Array  # [B, slots], false for an earlier episode's steps
  length: jax.Array | int  # [], the slot of the present step
  hidden: jax.Array  # [B, width]: h_{t-1}, which is zero at an episode's first step

  def sees(self) -> jax.Array:
    return (self.known & (jnp.arange(self.known.shape[1]) < self.length))[:, None]


class World(nn.Module):
  """The world model: an encoder and decoder, a transformer over steps, and prediction heads."""

  config: WorldConfig
  spec: Spec

  def setup(self) -> None:
    config, spec = self.config, self.spec
    latent, mlp = config.latents * config.classes, functools.partial(MLP, config.width)
    self.encoder: Any
    self.decoder: Any
    if spec.is_image:
      self.encoder = ImageEncoder(config.channels, latent)
      self.decoder = ImageDecoder(config.channels, spec.observation)
    else:
      self.encoder = mlp(config.coder_layers, latent)
      self.decoder = mlp(config.coder_layers, spec.observation[0])
    self.dynamics = Transformer(config.width, config.layers, config.heads)
    self.prior_head = mlp(0, latent)
    self.reward_head = mlp(config.head_layers, config.bins, silent=True)
    self.continuation_head = mlp(config.head_layers, 1)
    self.legal_head = mlp(1, spec.actions)
    self.teammates = Transformer(config.teammate_width, config.teammate_layers, config.heads)
    self.teammate_head = mlp(0, (spec.size - 1) * spec.actions)
    self.centre = self.variable("statistics", "centre", jnp.zeros, spec.observation[-1:])
    self.spread = self.variable("statistics", "spread", jnp.ones, spec.observation[-1:])
    if _weighs_pixels(spec, config):
      self.mean_frame = self.variable("statistics", "mean_frame", jnp.zeros, spec.observation)
      self.deviation = self.variable("statistics", "frame_deviation", jnp.zeros, spec.observation)

  @property
  def predicts_teammates(self) -> bool:
    return self.config.teammate_predictor and self.spec.size > 1

  @nn.nowrap
  def latents_in(self, states: jax.Array) -> jax.Array:
    """Returns the latents with which the states of `perceive` begin."""
    return states[..., : self.config.latents * self.config.classes]

  @nn.nowrap
  def teammate_guesses(self, states: jax.Array) -> jax.Array | None:
    """Returns each teammate's likeliest action in such states, [..., N - 1], if it is predicted."""
    if not self.predicts_teammates:
      return None
    chances = states[..., self.config.latents * self.config.classes + self.config.width :]
    return chances.reshape(*chances.shape[:-1], -1, self.spec.actions).argmax(-1)

  def scaled(self, observations: jax.Array) -> jax.Array:
    """Returns flat observations in the shape and scale that the encoder reads."""
    shaped = observations.reshape(*observations.shape[:-1], *self.spec.observation)
    return (shaped - self.centre.value) / self.spread.value

  def posterior(self, observations: jax.Array) -> jax.Array:
    """Returns the latent's probabilities [..., latents, classes], given observations."""
    return dist.latent_probs(self.encoder(self.scaled(observations)), self.config.classes)

  def prior(self, hidden: jax.Array) -> jax.Array:
    """Returns the next latent's probabilities, given the transformer's output."""
    return dist.latent_probs(self.prior_head(hidden), self.config.classes)

  def decode(self, latents: jax.Array) -> jax.Array:
    """Returns the flat observations that sampled latents stand for."""
    decoded = self.decoder(latents)
    if _weighs_pixels(self.spec, self.config):
      observations = 255 * nn.sigmoid(pixel_logits(decoded, self.mean_frame.value))
    else:
      observations = decoded * self.spread.value + self.centre.value
    return observations.reshape(*latents.shape[:-1], -1)

  def legal(self, latents: jax.Array, agents: jax.Array) -> jax.Array:
    """Returns the predicted masks of legal actions [B, A]."""
    return dist.predicted_legal(self.legal_head(latents), jnp.asarray(self.spec.exists)[agents])

  def outcome(self, hidden: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the expected reward, and the chance that the episode goes on."""
    reward = dist.two_hot_mean(self.reward_head(hidden), self.config.bin_limit)
    return reward, nn.sigmoid(self.continuation_head(hidden)[..., 0])

  def losses(self, batch: Windows, key: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Returns the paper's loss on a batch of windows, and its terms by name."""
    posterior = self.posterior(batch.observations)
    latents, sees = dist.sample_latent(posterior, key), causal_within(batch.episodes)
    hidden, _ = self.dynamics(self._mixed(latents, batch.actions, batch.agents[:, None]), sees)
    errors = self._reconstruction_errors(latents, batch.observations)
    next_latent, prior = posterior[:, 1:], self.prior(hidden[:, :-1])
    linked = batch.episodes[:, 1:] == batch.episodes[:, :-1]
    binary = optax.sigmoid_binary_cross_entropy
    reward = dist.two_hot_loss(self.reward_head(hidden), batch.rewards, self.config.bin_limit)

    def clipped(kl: jax.Array) -> jax.Array:
      return (jnp.maximum(_FREE_NATS, kl) * linked).sum() / jnp.maximum(1, linked.sum())

    terms = {
      "reconstruction": errors.sum() / batch.actions.size,
      "reward": reward.mean(),
      "continuation": binary(self.continuation_head(hidden)[..., 0], batch.continues).mean(),
      "legal": binary(self.legal_head(latents), batch.legal).sum(-1).mean(),
      "dynamics": clipped(dist.latent_kl(_stop(next_latent), prior)),
      "representation": clipped(dist.latent_kl(next_latent, _stop(prior))),
    }
    if self.predicts_teammates:
      logits = self._by_teammate(self.teammates(_stop(latents), sees)[0])
      wrong = optax.softmax_cross_entropy_with_integer_labels(logits, batch.teammates)
      terms["teammates"] = wrong.sum(-1).mean()
    weights = _WEIGHTS | {"reconstruction": self.config.reconstruction_weight}
    if bonus := self.config.latent_entropy:
      terms["latent_entropy"] = -(posterior * jnp.log(posterior)).sum() / batch.actions.size
      weights["latent_entropy"] = -bonus
    return sum((weights.get(name, 1) * x for name, x in terms.items()), jnp.zeros(())), terms

  def recall(
    self, latents: jax.Array, actions: jax.Array, agents: jax.Array, known: jax.Array, room: int
  ) -> Memory:
    """Returns the memory of [B, T] real steps, with `room` for more.

    Only the steps that are `known` belong to the present episode.
    """
    sees = causal_within(known)
    hidden, dynamics = self.dynamics(self._mixed(latents, actions, agents[:, None]), sees)
    teammates = self.teammates(latents, sees)[1] if self.predicts_teammates else []
    padding = [(0, 0)] * 3 + [(0, room), (0, 0)]
    dynamics, teammates = jax.tree.map(lambda x: jnp.pad(x, padding), (dynamics, teammates))
    slots = jnp.pad(known, [(0, 0), (0, room)], constant_values=True)
    return Memory(dynamics, teammates, slots, known.shape[1], hidden[:, -1] * known[:, -1:])

  def perceive(self, memory: Memory, latents: jax.Array) -> tuple[Memory, jax.Array]:
    """Returns the memory, and the state that the actor and the critic read.

    That is s_t = [z_t, h_{t-1}, the probabilities of each teammate's actions].
    """
    parts = [latents, memory.hidden]
    if self.predicts_teammates:
      x, cache = self.teammates(latents[:, None], memory.sees(), memory.teammates, memory.length)
      parts.append(nn.softmax(self._by_teammate(x)).reshape(len(x), -1))
      memory = memory.replace(teammates=cache)
    return memory, jnp.concatenate(parts, -1)

  def advance(
    self, memory: Memory, latents: jax.Array, actions: jax.Array, agents: jax.Array
  ) -> Memory:
    """Returns the memory after one more latent and action."""
    inputs = self._mixed(latents, actions, agents)[:, None]
    hidden, cache = self.dynamics(inputs, memory.sees(), memory.dynamics, memory.length)
    return memory.replace(dynamics=cache, length=memory.length + 1, hidden=hidden[:, 0])

  def _reconstruction_errors(self, latents: jax.Array, observations: jax.Array) -> jax.Array:
    decoded = self.decoder(latents)
    if not _weighs_pixels(self.spec, self.config):
      return jnp.square(decoded - self.scaled(observations))
    mean_frame, images = self.mean_frame.value, observations.reshape(decoded.shape) / 255
    logits = pixel_logits(decoded, mean_frame)
    return weighted_cross_entropy(logits, images, mean_frame, self.deviation.value)

  def _mixed(self, latents: jax.Array, actions: jax.Array, agents: jax.Array) -> jax.Array:
    """Appends a one-hot action to each latent.

    Under action scaling, action a of agent i has the index i A + a. Nothing else tells the model
    which agent it is.
    """
    count, scaled = self.spec.actions, self.config.action_scaling
    codes = jax.nn.one_hot(actions + scaled * agents * count, count * self.spec.size**scaled)
    # As long as the latent, so that the dynamics do not overlook it among so many ones.
    return jnp.concatenate([latents, codes * self.config.latents**0.5], -1)

  def _by_teammate(self, x: jax.Array) -> jax.Array:
    return self.teammate_head(x).reshape(*x.shape[:-1], -1, self.spec.actions)


def _weighs_pixels(spec: Spec, config: WorldConfig) -> bool:
  return spec.is_image and config.pixel_loss == "weighted_cross_entropy"


def statistics_of(observations: np.ndarray, spec: Spec, config: WorldConfig) -> dict[str, Any]:
  """Returns the world model's fixed statistics of observations [..., flat], such as their scale."""
  centre, spread = (
    np.zeros(spec.observation[-1], np.float32),
    np.float32(255 if spec.is_image else 1),
  )
  if config.standardise:
    rows = observations.reshape(-1, len(centre)).astype(np.float64)
    # A feature that hardly varies in random play must not be blown up.
    centre, spread = rows.mean(0), np.maximum(rows.std(0), 0.5 * rows.std(0).mean() + 1e-6)
  spreads = np.broadcast_to(spread, centre.shape)
  statistics = {"centre": centre.astype(np.float32), "spread": spreads.astype(np.float32)}
  if _weighs_pixels(spec, config):
    statistics |= frame_statistics(observations.reshape(-1, *spec.observation))
  return statistics
