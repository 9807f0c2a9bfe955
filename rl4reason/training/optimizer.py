"""AdamW with clipping, a learning-rate schedule, and a guard against non-finite updates."""

import dataclasses
import functools
import math
from typing import Literal

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from rl4reason.runtime.errors import UserError
from rl4reason.runtime.mesh import Tree, sharding, shardings_of
from rl4reason.runtime.settings import Count, Decay, Natural, NonNegative, Positive


@dataclasses.dataclass(slots=True)
class OptimizerConfig:
  learning_rate: NonNegative = 1e-6
  schedule: Literal["constant", "linear", "cosine"] = "constant"
  warmup_steps: Natural = 0
  # The step at which a decay reaches zero. It is not `steps`, which may change on a resume.
  decay_steps: Count | None = None
  b1: Decay = 0.9
  b2: Decay = 0.999
  eps: Positive = 1e-8
  weight_decay: NonNegative = 0.0  # On matrices only.
  max_grad_norm: Positive | None = 1.0

  def check(self, key: str, steps: int) -> None:
    """Refuses a schedule that is incomplete, or that reaches zero before `steps` steps are done."""
    if self.schedule != "constant" and (self.decay_steps or 0) <= self.warmup_steps:
      raise UserError(
        f"{key}.schedule={self.schedule} needs {key}.decay_steps, the step at which the rate "
        f"reaches zero, to be above {key}.warmup_steps."
      )
    if self.schedule != "constant" and self.decay_steps and steps > self.decay_steps:
      raise UserError(
        f"The learning rate reaches zero at {key}.decay_steps={self.decay_steps}, so the last "
        f"{steps - self.decay_steps} of steps={steps} would change nothing. Set "
        f"{key}.decay_steps={steps} for a new run, or {key}.schedule=constant, or take fewer steps."
      )


def learning_rate(config: OptimizerConfig, step: int) -> float:
  """The rate for a step, counted from 0. All updates of a step share it."""
  if step < config.warmup_steps:
    return config.learning_rate * (step + 1) / config.warmup_steps
  if config.schedule == "constant" or config.decay_steps is None:
    return config.learning_rate
  done = min(1, (step - config.warmup_steps) / (config.decay_steps - config.warmup_steps))
  left = 1 - done if config.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
  return config.learning_rate * left


class Optimizer:
  """Updates one tree of float32 weights. Its state is split over the mesh as they are."""

  def __init__(self, config: OptimizerConfig, weights: Tree, mesh: Mesh) -> None:
    layout, whole = shardings_of(weights), sharding(mesh, (), ())
    state_layout = optax.ScaleByAdamState(count=whole, mu=layout, nu=layout)
    self.init = jax.jit(optax.scale_by_adam().init, out_shardings=state_layout)
    self.apply = jax.jit(
      functools.partial(adam_step, config),
      donate_argnums=(0, 1),
      out_shardings=(layout, state_layout, whole),
    )


def adam_step(
  config: OptimizerConfig,
  weights: Tree,
  state: Tree,
  grads: Tree,
  rate: jax.Array,
  stacked: bool = False,
) -> tuple[Tree, Tree, jax.Array]:
  """New weights and state, and the gradient's norm. If that is not finite, nothing changes.

  `stacked` says that each tensor has a leading axis of copies, as those under "layers" always do.
  """
  norm = optax.tree.norm(grads)
  finite = jnp.isfinite(norm)
  if config.max_grad_norm is not None:
    grads = optax.tree.scale(jnp.minimum(1, config.max_grad_norm / norm), grads)
  moved = optax.ScaleByAdamState(
    state.count + 1,
    optax.tree.update_moment(grads, state.mu, config.b1, 1),
    optax.tree.update_moment(grads, state.nu, config.b2, 2),
  )
  # If the step could read the old moments, XLA would copy them before it overwrote them.
  state = jax.lax.optimization_barrier(optax.tree.where(finite, moved, state))
  mu = optax.tree.bias_correction(state.mu, config.b1, state.count)
  nu = optax.tree.bias_correction(state.nu, config.b2, state.count)

  def step(path: tuple[jax.tree_util.DictKey, ...], w: jax.Array, m: Tree, v: Tree) -> jax.Array:
    is_matrix = w.ndim - (stacked or any(part.key == "layers" for part in path)) >= 2
    direction = m / (jnp.sqrt(v) + config.eps) + (config.weight_decay * w if is_matrix else 0)
    return jnp.where(finite, w - rate * direction, w)

  return jax.tree.map_with_path(step, weights, mu, nu), state, norm
