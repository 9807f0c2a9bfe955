"""Applies any optax transformation to sharded weights whose layers are stacked."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding

from rl4reason.devices.compiling import shared_by_shapes
from rl4reason.devices.mesh import Tree, of_one_layer, sharding, shardings_of
from rl4reason.learner.optimizer import AdamW, ConfiguredOptimizer, OptimizerConfig, make_optimizer
from rl4reason.models.decoder import Variables
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.user_code import UserCode


class OptimizerStep:
  """The jitted `init` and `apply_step` of one optimiser, with its state sharded as the weights are.

  The model stacks its layers along a leading axis, which would mislead any transformation that
  looks at a tensor's rank or norm, such as Muon or Adafactor. So the transformation is shown a
  list of layers instead. The built-in AdamW knows about the stacks, and saves that copy.
  """

  def __init__(
    self, optimizer: optax.GradientTransformation, shapes: Variables, mesh: Mesh
  ) -> None:
    """Traces `optimizer` on `shapes`, the trained arrays' shapes with their shardings."""
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
      raise UserError(
        "The optimiser must be an optax transformation, such as optax.adam(1e-6), "
        f"not {optimizer!r:.80}."
      )
    self._optimizer, self._is_stacked = optimizer, isinstance(optimizer, AdamW)
    is_scheduled = isinstance(optimizer, ConfiguredOptimizer) and optimizer.config.is_scheduled
    self._example_args = {"learning_rate": np.float32(0)} if is_scheduled else {}
    with UserCode("optimiser"):
      state = jax.eval_shape(self._init, shapes)
      jax.eval_shape(self._apply_step, shapes, state, shapes, self._example_args)
    self.state_shapes = _sharded_like(state, self._as_seen(shapes), mesh)
    layouts = shardings_of(shapes), shardings_of(self.state_shapes)
    self.init = jax.jit(self._init, out_shardings=layouts[1])
    self.apply_step = jax.jit(self._apply_step, donate_argnums=(0, 1), out_shardings=layouts)

  def extra_args(self, learning_rate: float | None) -> dict[str, Any]:
    """Returns the last argument of `apply_step`, or refuses a rate that is missing or unusable."""
    if learning_rate is None and self._example_args:
      raise UserError(
        "This optimiser has a schedule. Pass learning_rate=config.optimizer.rate_at(step)."
      )
    if learning_rate is not None and not isinstance(self._optimizer, ConfiguredOptimizer):
      raise UserError(
        "learning_rate= is for an optimiser from make_optimizer. Give an optax transformation its "
        "own schedule instead."
      )
    return {} if learning_rate is None else {"learning_rate": np.float32(learning_rate)}

  def compile(self, params: Variables, opt_state: optax.OptState) -> Any:
    """Returns the executable of `apply_step`. The arguments may be only shapes."""
    return self.apply_step.lower(params, opt_state, params, self._example_args).compile()

  def _init(self, params: Variables) -> optax.OptState:
    return self._optimizer.init(self._as_seen(params))

  def _apply_step(
    self, params: Variables, opt_state: optax.OptState, grads: Variables, extra_args: dict[str, Any]
  ) -> tuple[Variables, optax.OptState]:
    seen_grads, seen_params = self._as_seen(grads), self._as_seen(params)
    updates, opt_state = self._optimizer.update(seen_grads, opt_state, seen_params, **extra_args)
    updates = updates if self._is_stacked else _stack_layers(updates)
    new_params: Any = optax.apply_updates(params, updates)
    return new_params, opt_state

  def _as_seen(self, tree: Tree) -> Tree:
    return tree if self._is_stacked else _unstack_layers(tree)


def make_optimizer_step(
  optimizer: optax.GradientTransformation, shapes: Variables, mesh: Mesh
) -> OptimizerStep:
  """Returns the optimiser's jitted steps. Built-in AdamWs with equal settings share theirs."""
  if isinstance(optimizer, AdamW):
    return _adamw_step(shapes, dataclasses.astuple(optimizer.config), mesh)
  return OptimizerStep(optimizer, shapes, mesh)


@shared_by_shapes
def _adamw_step(shapes: Variables, settings: tuple[Any, ...], mesh: Mesh) -> OptimizerStep:
  return OptimizerStep(make_optimizer(OptimizerConfig(*settings)), shapes, mesh)


def _unstack_layers(tree: Tree) -> Tree:
  """Replaces each subtree under the key "layers", whose leaves are [L, ...], by a list of L."""
  if not isinstance(tree, Mapping):
    return tree

  def unstack(stacks: Tree) -> list[Tree]:
    count = jax.tree.leaves(stacks)[0].shape[0]
    return [jax.tree.map(lambda x, i=i: _layer(x, i), stacks) for i in range(count)]

  return {key: unstack(x) if key == "layers" else _unstack_layers(x) for key, x in tree.items()}


def _layer(stack: Any, index: int) -> Any:
  if isinstance(stack, jax.ShapeDtypeStruct):
    return stack.update(shape=stack.shape[1:], sharding=of_one_layer(stack.sharding))
  return stack[index]


def _stack_layers(tree: Tree) -> Tree:
  if isinstance(tree, list):
    return jax.tree.map(lambda *layers: jnp.stack(layers), *tree)
  return {key: _stack_layers(x) for key, x in tree.items()} if isinstance(tree, Mapping) else tree


def _sharded_like(state: Tree, params: Tree, mesh: Mesh) -> Tree:
  """Gives each array of an optimiser's state the sharding of the weight that it belongs to.

  That is the weight of the same shape whose path ends the array's own. Counters, factored
  statistics and the like belong to none, and every device holds them whole.
  """
  by_path = dict(jax.tree.leaves_with_path(params))

  def sharding_of(path: tuple[Any, ...], shape: tuple[int, ...]) -> NamedSharding:
    owners = (by_path.get(path[start:]) for start in range(len(path)))
    matches = (x.sharding for x in owners if x is not None and x.shape == shape)
    return next(matches, sharding(mesh, (), ()))

  return jax.tree.map_with_path(
    lambda path, x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding_of(path, x.shape)),
    state,
  )
