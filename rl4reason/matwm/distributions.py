"""Categorical latents, and numbers as distributions over bins (DreamerV3, arXiv:2301.04104)."""

import jax
import jax.numpy as jnp
import numpy as np

_UNIFORM_SHARE = 0.01
_ILLEGAL = -1e9


def symlog(x: jax.Array) -> jax.Array:
  """Compresses large magnitudes as sign(x) log(1 + |x|)."""
  return jnp.sign(x) * jnp.log1p(jnp.abs(x))


def symexp(x: jax.Array) -> jax.Array:
  """Inverts `symlog`."""
  return jnp.sign(x) * jnp.expm1(jnp.abs(x))


def two_hot(x: jax.Array, bins: int, limit: float) -> jax.Array:
  """Weights [..., bins] on the two neighbours of symlog x, whose mean is symlog x."""
  place = (jnp.clip(symlog(x), -limit, limit) + limit) * (bins - 1) / (2 * limit)
  return jnp.maximum(0, 1 - jnp.abs(place[..., None] - np.arange(bins)))


def two_hot_loss(logits: jax.Array, target: jax.Array, limit: float) -> jax.Array:
  """Returns the cross-entropy [...] of `logits` [..., bins] against a two-hot encoded target."""
  return -(two_hot(target, logits.shape[-1], limit) * jax.nn.log_softmax(logits)).sum(-1)


def two_hot_mean(logits: jax.Array, limit: float) -> jax.Array:
  """Returns the value [...] that `logits` [..., bins] predict, by averaging in symlog space."""
  return symexp((jax.nn.softmax(logits) * np.linspace(-limit, limit, logits.shape[-1])).sum(-1))


def latent_probs(logits: jax.Array, classes: int) -> jax.Array:
  """Returns probabilities [..., latents, classes], mixed with the uniform to keep KLs finite."""
  probs = jax.nn.softmax(logits.reshape(*logits.shape[:-1], -1, classes))
  return (1 - _UNIFORM_SHARE) * probs + _UNIFORM_SHARE / classes


def sample_latent(probs: jax.Array, key: jax.Array | None) -> jax.Array:
  """One-hots, flattened, whose gradient is that of `probs`. With no key, the likeliest classes."""
  classes, fixed = probs.shape[-1], jax.lax.stop_gradient(probs)
  if key is None:
    chosen = fixed.argmax(-1)
  else:
    # One number for each latent, where the Gumbel trick would draw one for each class.
    below = jnp.matmul(fixed, np.tri(classes, k=-1, dtype=np.float32).T, precision="highest")
    chosen = (below[..., 1:] <= jax.random.uniform(key, (*probs.shape[:-1], 1))).sum(-1)
  return (jax.nn.one_hot(chosen, classes) + (probs - fixed)).reshape(*probs.shape[:-2], -1)


def latent_kl(q: jax.Array, p: jax.Array) -> jax.Array:
  """Returns KL[q || p] of distributions [..., latents, classes], summed over the latents."""
  return (q * (jnp.log(q) - jnp.log(p))).sum((-2, -1))


def legal_log_probs(logits: jax.Array, legal: jax.Array) -> jax.Array:
  """Returns log-probabilities [..., A] that give illegal actions no weight."""
  return jax.nn.log_softmax(jnp.where(legal, logits, _ILLEGAL))


def predicted_legal(logits: jax.Array, exists: jax.Array) -> jax.Array:
  """Returns a mask [..., A] of the actions predicted legal, always including the likeliest."""
  logits = jnp.where(exists, logits, _ILLEGAL)
  return (logits > 0) | jax.nn.one_hot(logits.argmax(-1), logits.shape[-1], dtype=bool)
