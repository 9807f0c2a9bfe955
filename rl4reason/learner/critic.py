"""PPO's critic: a linear value head on the policy's trunk, and the advantages that it gives."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from rl4reason.devices.arrays import Array
from rl4reason.devices.mesh import Tree, sharding
from rl4reason.learner.batch import TrainSequence
from rl4reason.learner.objectives import Objective


def head_shapes(width: int, mesh: Mesh) -> Tree:
  """Returns the shapes of the value head's arrays, which every device holds whole."""
  whole = sharding(mesh, (), ())
  shapes = {"weight": (width,), "bias": ()}
  return {k: jax.ShapeDtypeStruct(x, jnp.float32, sharding=whole) for k, x in shapes.items()}


def values_of(head: Tree, hidden: jax.Array) -> jax.Array:
  """Returns the float32 value [...] of each hidden state [..., D]."""
  return jnp.matmul(hidden.astype(jnp.float32), head["weight"], precision="highest") + head["bias"]


def gae(rewards: np.ndarray, values: np.ndarray, discount: float, decay: float) -> np.ndarray:
  """Returns generalised advantages [N, M] (arXiv:1506.02438). Inputs are zero past a row's end."""
  next_values = np.pad(values[:, 1:], ((0, 0), (0, 1)))
  advantages = rewards + discount * next_values - values
  for t in reversed(range(advantages.shape[1] - 1)):
    advantages[:, t] += discount * decay * advantages[:, t + 1]
  return advantages


def value_loss(values: jax.Array, old_values: Array, returns: Array, clip: float) -> jax.Array:
  """Returns half the squared error of the value, or of its clipped move, whichever is larger."""
  clipped_values = jnp.clip(values, old_values - clip, old_values + clip)
  error, clipped_error = (values - returns) ** 2, (clipped_values - returns) ** 2
  return jnp.where(clipped_error > error, clipped_error, error) / 2


def with_advantages(
  sequences: Sequence[TrainSequence], objective: Objective
) -> list[TrainSequence]:
  """Turns the sequences' token rewards into returns, and into advantages whitened over them all."""
  lengths = np.array([len(sequence.token_index) for sequence in sequences], int)
  mask = np.arange(lengths.max(initial=1)) < lengths[:, None]
  rewards, values = np.zeros((2, *mask.shape))
  for row, x in enumerate(sequences):
    rewards[row, mask[row]], values[row, mask[row]] = x.advantages, x.old_values
    if x.reference_logprobs is not None and x.old_logprobs is not None:
      rewards[row, mask[row]] -= objective.kl * (x.old_logprobs - x.reference_logprobs)
  advantages = gae(rewards, values, objective.discount, objective.gae_lambda)
  centred = advantages - advantages[mask].sum() / max(mask.sum(), 1)
  variance = np.square(centred[mask]).sum() / max(mask.sum() - 1, 1)
  whitened, returns = centred / np.sqrt(variance + 1e-8), advantages + values
  return [
    dataclasses.replace(x, advantages=whitened[row, mask[row]], returns=returns[row, mask[row]])
    for row, x in enumerate(sequences)
  ]
