import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from rl4reason.learner.apply_step import OptimizerStep
from rl4reason.learner.optimizer import OptimizerConfig, adam_step, make_optimizer
from tests import tiny


@pytest.mark.parametrize(
  ("schedule", "expected"),
  [
    ("constant", [0.5, 1, 1, 1, 1, 1, 1, 1]),
    ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25, 0, 0]),
    ("cosine", [0.5, 1, 1, 0.853553, 0.5, 0.146447, 0, 0]),
  ],
)
def test_schedules(schedule, expected):
  config = OptimizerConfig(1.0, schedule, warmup_steps=2, decay_steps=6)
  assert [config.rate_at(step) for step in range(8)] == pytest.approx(expected, abs=1e-6)


def test_it_is_clipped_adamw_that_decays_matrices_only():
  model = tiny.model()
  weights = model.variables["params"]
  expected = jax.tree.map(np.array, weights)
  matrices = jax.tree.map_with_path(lambda path, _: "norm" not in str(path), expected)
  theirs = optax.chain(
    optax.clip_by_global_norm(1.0), optax.adamw(0.1, weight_decay=0.5, mask=matrices)
  )
  shapes = jax.tree.map(
    lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), weights
  )
  ours = OptimizerStep(make_optimizer(OptimizerConfig(weight_decay=0.5)), shapes, model.mesh)
  state, their_state = ours.init(weights), theirs.init(expected)
  for scale in (10.0, 1e-4, 1.0):
    grads = jax.tree.map(lambda x, scale=scale: scale * jnp.cos(100 * x), expected)
    weights, state = ours.apply_step(weights, state, grads, ours.extra_args(0.1))
    updates, their_state = jax.jit(theirs.update)(grads, their_state, expected)
    expected = optax.apply_updates(expected, updates)
  tiny.assert_trees_close(weights, expected, 1e-5)


@pytest.mark.parametrize(("stacked", "kept"), [(False, [1, 0.5, 0.5]), (True, [1, 1, 0.5])])
def test_a_stack_of_vectors_is_no_matrix_and_a_kernel_is_one(stacked, kept):
  weights = {str(n): np.ones((1,) * n, "f") for n in (1, 2, 4)}
  state, still = optax.scale_by_adam().init(weights), jax.tree.map(np.zeros_like, weights)
  moved, *_ = adam_step(OptimizerConfig(weight_decay=0.5), weights, state, still, 1.0, stacked)
  assert [x.item() for x in moved.values()] == kept
