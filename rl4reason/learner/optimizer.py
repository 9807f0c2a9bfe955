"""The optimiser that a config describes: AdamW or the user's own, with clipping and a schedule."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax

from rl4reason.devices.mesh import Tree
from rl4reason.runtime import settings
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.settings import Count, Decay, Natural, NonNegative, Positive
from rl4reason.runtime.user_code import UserCode

ADAMW_KEYS = ("b1", "b2", "eps", "weight_decay")


@dataclasses.dataclass(slots=True)
class OptimizerConfig:
  """The learning rate with its schedule, and the transformation that it is given to."""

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
  # A function from the learning rate to an optax transformation. None is AdamW.
  transform: Callable[[Any], optax.GradientTransformation] | None = None

  @property
  def is_scheduled(self) -> bool:
    """Whether the rate changes from step to step."""
    return self.schedule != "constant" or self.warmup_steps > 0

  def rate_at(self, step: int) -> float:
    """Returns the learning rate of a step, counted from 0. All updates of a step share it."""
    if step < self.warmup_steps:
      return self.learning_rate * (step + 1) / self.warmup_steps
    if self.schedule == "constant" or self.decay_steps is None:
      return self.learning_rate
    done = min(1, (step - self.warmup_steps) / (self.decay_steps - self.warmup_steps))
    left = 1 - done if self.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
    return self.learning_rate * left

  def check(self, key: str, steps: int) -> None:
    """Refuses settings that would be ignored, and a schedule that ends before `steps` steps do."""
    defaults = OptimizerConfig()
    for name in ADAMW_KEYS if self.transform else ():
      if getattr(self, name) != getattr(defaults, name):
        raise UserError(
          f"{key}.{name} is a setting of the built-in AdamW, which {key}.transform replaces. Set "
          f"it back to {getattr(defaults, name)}, and pass it to your transformation instead."
        )
    if self.transform:
      with UserCode("optimiser"):
        made = self.transform(self.learning_rate)
      if not isinstance(made, optax.GradientTransformation):
        raise UserError(f"{key}.transform must return an optax transformation, not {made!r:.80}.")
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


class ConfiguredOptimizer(optax.GradientTransformationExtraArgs):
  """A transformation whose `update` takes the step's `learning_rate` as a keyword."""

  config: OptimizerConfig


class AdamW(ConfiguredOptimizer):
  """The built-in optimiser, which takes the layers' weights as the model stacks them."""


def make_optimizer(config: OptimizerConfig) -> optax.GradientTransformationExtraArgs:
  """Returns the optimiser that `train` uses: clipping by the global norm, then the transformation.

  The config's schedule counts steps rather than updates, so if it has one, pass
  `learning_rate=config.rate_at(step)` to `train_step`.
  """
  settings.check(config, "optimizer.")
  config.check("optimizer", steps=0)
  config = dataclasses.replace(config)

  def transformation(rate: Any) -> optax.GradientTransformation:
    return config.transform(rate) if config.transform else _adamw(config, rate)

  def update(
    grads: Tree, state: Tree, params: Tree = None, *, learning_rate: Any = config.learning_rate
  ) -> tuple[Tree, Tree]:
    clipped = _clipped(grads, optax.tree.norm(grads), config.max_grad_norm)
    return transformation(learning_rate).update(clipped, state, params)

  def init(params: Tree) -> Tree:
    return transformation(config.learning_rate).init(params)

  functions: Any = init, update
  optimizer = ConfiguredOptimizer(*functions) if config.transform else AdamW(*functions)
  optimizer.config = config
  return optimizer


def adam_step(
  config: OptimizerConfig,
  weights: Tree,
  state: Tree,
  grads: Tree,
  rate: jax.Array,
  stacked: bool = False,
) -> tuple[Tree, Tree, jax.Array]:
  """Takes a clipped AdamW step inside a compiled loop, or none if the gradient is not finite.

  `stacked` says that every tensor has a leading axis of copies, as those under "layers" always do.

  Returns:
    The new weights, the new state, and the gradient's norm before clipping.
  """
  norm = optax.tree.norm(grads)
  grads = _clipped(grads, norm, config.max_grad_norm)
  updates, new_state = _adamw(config, rate, stacked).update(grads, state, weights)
  stepped = optax.apply_updates(weights, updates), new_state
  weights, state = optax.tree.where(jnp.isfinite(norm), stepped, (weights, state))
  return weights, state, norm


def _clipped(grads: Tree, norm: Any, max_norm: float | None) -> Tree:
  return grads if max_norm is None else optax.tree.scale(jnp.minimum(1, max_norm / norm), grads)


def _adamw(
  config: OptimizerConfig, rate: Any, stacked: bool = False
) -> optax.GradientTransformation:
  """Returns AdamW that updates in place. `optax.adamw` needs a copy as large as the weights."""

  def update(grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
    state = optax.ScaleByAdamState(
      state.count + 1,
      optax.tree.update_moment(grads, state.mu, config.b1, 1),
      optax.tree.update_moment(grads, state.nu, config.b2, 2),
    )
    # If the step could read the old moments, XLA would copy them before it overwrote them.
    state = jax.lax.optimization_barrier(state)
    mu = optax.tree.bias_correction(state.mu, config.b1, state.count)
    nu = optax.tree.bias_correction(state.nu, config.b2, state.count)
    return jax.tree.map_with_path(step, params, mu, nu), state

  def step(path: tuple[jax.tree_util.DictKey, ...], w: jax.Array, m: Tree, v: Tree) -> jax.Array:
    is_matrix = w.ndim - (stacked or any(part.key == "layers" for part in path)) >= 2
    return -rate * (m / (jnp.sqrt(v) + config.eps) + (config.weight_decay * w if is_matrix else 0))

  return optax.GradientTransformation(optax.scale_by_adam().init, update)
