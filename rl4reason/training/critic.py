"""PPO's critic: a linear value head on the policy's trunk, and the advantages that it gives."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from rl4reason.runtime.mesh import Tree, constrain, sharding
from rl4reason.training.micro_batches import MicroBatch
from rl4reason.training.objectives import Objective


def head_shapes(width: int, mesh: Mesh) -> Tree:
  whole = sharding(mesh, (), ())
  shapes = {"weight": (width,), "bias": ()}
  return {k: jax.ShapeDtypeStruct(x, jnp.float32, sharding=whole) for k, x in shapes.items()}


def values_of(head: Tree, hidden: jax.Array) -> jax.Array:
  return hidden.astype(jnp.float32) @ head["weight"] + head["bias"]


def gae(rewards: jax.Array, values: jax.Array, discount: float, decay: float) -> jax.Array:
  """Generalised advantages [..., L] (arXiv:1506.02438). Inputs are zero past a row's end."""
  following = jnp.concatenate([values[..., 1:], jnp.zeros_like(values[..., :1])], -1)
  errors = jnp.moveaxis(rewards + discount * following - values, -1, 0)

  def back(later: jax.Array, error: jax.Array) -> tuple[jax.Array, jax.Array]:
    return (error + discount * decay * later,) * 2

  return jnp.moveaxis(jax.lax.scan(back, jnp.zeros_like(errors[0]), errors, reverse=True)[1], 0, -1)


def value_loss(values: jax.Array, old: jax.Array, returns: jax.Array, clip: float) -> jax.Array:
  """Half the squared error, of the value or of its clipped move from `old`, whichever is worse."""
  free, held = (values - returns) ** 2, (jnp.clip(values, old - clip, old + clip) - returns) ** 2
  return jnp.where(held > free, held, free) / 2


def with_advantages(micros: Sequence[MicroBatch], objective: Objective) -> list[MicroBatch]:
  """Turns the rewards of a whole rollout into returns, and into advantages whitened over it."""
  settings = objective.kl, objective.discount, objective.gae_lambda
  found = [_estimate(micro, *settings) for micro in micros]
  count, total, squares = (sum(float(sums[i]) for *_, sums in found) for i in range(3))
  mean = total / max(count, 1)
  variance = max(0, squares - total * mean) / max(count - 1, 1)
  return [
    dataclasses.replace(
      m, advantage=(advantage - mean) * (variance + 1e-8) ** -0.5, returns=returns
    )
    for m, (advantage, returns, _) in zip(micros, found, strict=True)
  ]


@jax.jit
def _estimate(
  micro: MicroBatch, kl: float, discount: float, decay: float
) -> tuple[jax.Array, jax.Array, jax.Array]:
  rewards = micro.advantage - kl * (micro.old - micro.reference)
  advantage = constrain(gae(rewards, micro.values, discount, decay), "batch")
  sums = jnp.stack([(micro.places >= 0).sum(), advantage.sum(), (advantage**2).sum()])
  return advantage, advantage + micro.values, constrain(sums)
