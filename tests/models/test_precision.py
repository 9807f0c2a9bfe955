import dataclasses
import functools
import itertools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rl4reason
from rl4reason.devices.compiling import Compiled
from rl4reason.devices.mesh import sharding
from rl4reason.devices.properties import fastest_dtype
from rl4reason.learner import loss_scale
from rl4reason.models import precision
from rl4reason.models.model import write_folder
from rl4reason.models.products import for_each_row, matmul, outer_sum, project
from rl4reason.sampling.decoding.weights import SharedWeights, for_sampling
from rl4reason.sampling.sampler import sample
from tests import tiny

KEY = jax.random.key(0)
SIDES = list(itertools.product((1, 2, 33), repeat=3))


def test_bfloat16_products_of_any_shape_are_exact_in_float32():
  rng = np.random.default_rng(0)
  pairs = [
    [rng.integers(-99, 99, (*stack, *shape)).astype(jnp.bfloat16) for shape in ((m, k), (k, n))]
    for stack in ((), (1, 3))
    for m, k, n in SIDES
  ]

  def products(a, b):
    return matmul(a, b), matmul(a, b.mT, transpose_b=True), outer_sum(a.mT, b)

  found = Compiled(lambda pairs: [products(*pair) for pair in pairs])(pairs)
  for (a, b), results in zip(pairs, found, strict=True):
    for result in results:
      np.testing.assert_array_equal(result, np.float32(a) @ np.float32(b), strict=True)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("shape", [(3,), (2, 3, 5), (2**15, 1), (2, 300, 64)])
def test_the_gradient_of_a_bias_is_the_float32_sum_over_its_rows(shape, dtype):
  d_y = np.random.default_rng(0).integers(0, 9, shape).astype(dtype)
  gradient = Compiled(lambda bias, d_y: jax.vjp(lambda x: for_each_row(x, shape), bias)[1](d_y)[0])
  expected = np.float32(d_y).reshape(-1, shape[-1]).sum(0).astype(dtype)
  np.testing.assert_array_equal(gradient(np.zeros(shape[-1], dtype), d_y), expected, strict=True)


def test_a_cpu_multiplies_in_bfloat16_in_both_passes_and_keeps_the_weights_gradient_float32():
  x = jax.random.randint(jax.random.key(0), (256, 128), -9, 9).astype(jnp.bfloat16)
  weight = jax.random.randint(jax.random.key(1), (192, 128), -9, 9).astype(jnp.float32)
  step = Compiled(jax.value_and_grad(lambda *inputs: project(*inputs, jnp.float32).sum(), (0, 1)))
  _, (_, d_weight) = step(x, weight)
  np.testing.assert_array_equal(d_weight, np.tile(np.float32(x).sum(0), (192, 1)), strict=True)
  if fastest_dtype(jax.devices()[0]) == "bfloat16":
    computations = step.ahead_of_time(x, weight).as_text().split("\n\n")
    signatures = [text.strip().splitlines()[0] for text in computations if " dot(" in text]
    assert len(signatures) == 3 and all(text.count(": bf16[") == 2 for text in signatures)


@pytest.mark.parametrize(
  ("platform", "capability", "has_instructions", "width", "expected"),
  [
    ("gpu", "9.0", None, 64, "bfloat16"),
    ("gpu", "7.5", None, 2048, "float16"),
    ("gpu", "6.1", None, 2048, "float32"),
    ("tpu", "", None, 64, "bfloat16"),
    ("cpu", "", True, 576, "bfloat16"),
    ("cpu", "", True, 64, "float32"),
    ("cpu", "", False, 576, "float32"),
  ],
)
def test_auto_has_16_bits_only_where_that_is_faster(
  model, monkeypatch, platform, capability, has_instructions, width, expected
):
  if platform == "cpu":
    monkeypatch.setattr(
      precision, "fastest_dtype", lambda _: ["float32", "bfloat16"][has_instructions]
    )
  device = types.SimpleNamespace(platform=platform, compute_capability=capability)
  mesh = types.SimpleNamespace(devices=np.array([device]), size=1)
  arch = dataclasses.replace(model.decoder.arch, width=width)
  assert precision.compute_dtype("auto", arch, mesh) == expected


def test_a_family_that_overflows_in_float16_keeps_float32(model):
  t4 = types.SimpleNamespace(platform="gpu", compute_capability="7.5")
  mesh = types.SimpleNamespace(devices=np.array([t4]), size=1)
  gemma = dataclasses.replace(model.decoder.arch, norms="both")
  assert precision.compute_dtype("auto", gemma, mesh) == "float32"
  with pytest.raises(rl4reason.UserError, match="overflow in float16"):
    precision.compute_dtype("float16", gemma, mesh)


def test_a_model_that_overflows_in_float16_samples_nothing(model):
  params = jax.tree.map(lambda x: x * 300, model.variables["params"])
  large = model.with_variables(params=params).with_decoder(dtype="float16")
  with pytest.raises(rl4reason.UserError, match="overflows in float16"):
    sample(large, [rl4reason.Group.start([5, 6], [()])], rl4reason.SamplingConfig(2), KEY)


@pytest.mark.parametrize(("size", "first_peak"), [(1e-7, 16), (1, 16), (1e5, 16), (1, 2.0**24)])
def test_a_float16_gradient_is_float32s_at_any_size_and_after_an_overflow(
  model, monkeypatch, size, first_peak
):
  monkeypatch.setattr(loss_scale, "_FIRST_PEAK", first_peak)
  (groups, rewards), states = tiny.ragged_groups(), {}
  for dtype in ("float32", "float16"):
    policy = model.with_decoder(dtype=dtype)
    learner = rl4reason.make_learner(policy, rl4reason.Objective(), optax.identity())
    batch = learner.make_batch(tiny.scored(groups, rewards), [size * x for x in rewards])
    states[dtype] = learner.grads(state := learner.init(policy), batch)
  tiny.assert_trees_close(states["float16"], states["float32"], 0.02)
  _, metrics = learner.train_step(state, batch)
  assert (metrics["overflows"] > 0) == (first_peak > 16) and not metrics["skipped_updates"]


def test_a_frozen_base_is_held_once_in_bfloat16(model, tmp_path):
  write_folder(model, tmp_path, "bfloat16")
  config = dataclasses.replace(tiny.config().model, path=tmp_path, dtype="bfloat16", lora_rank=2)
  adapted = rl4reason.init_model(config, tiny.mesh())
  base = adapted.variables["params"]
  assert {x.dtype.name for x in jax.tree.leaves(base)} == {"bfloat16"}
  weights = SharedWeights(adapted).weights
  first_layer = weights.layer(0, 1).variables["params"]
  for ours, stored in [(weights.outside.variables["params"]["head"], base["head"])] + [
    (first_layer[name]["weight"], base["layers"][name]["weight"]) for name in ("q", "down")
  ]:
    assert ours.unsafe_buffer_pointer() == stored.unsafe_buffer_pointer()


def test_loading_rounds_no_weight_and_a_learner_trains_float32_ones(model, tmp_path):
  load = functools.partial(rl4reason.load_model, mesh=tiny.mesh(), dtype="bfloat16")
  for stored in ("float32", "bfloat16"):
    write_folder(model, tmp_path / stored, stored)
    loaded = load(tmp_path / stored)
    assert {x.dtype.name for x in jax.tree.leaves(loaded.variables)} == {stored}
  learner = rl4reason.make_learner(loaded, rl4reason.Objective(), optax.sgd(1.0))
  state = learner.init(loaded)
  assert {x.dtype.name for x in jax.tree.leaves(state.params)} == {"float32"}
  assert learner.model(state).version == loaded.version


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("step", [0.0, 2e-5, -1e-4])
def test_an_update_far_below_the_resolution_reaches_the_sampler_and_the_trainer(model, step, dtype):
  """Rounded to the nearest, these weights would show only a small part of the update."""
  start = np.random.default_rng(0).normal(0, 0.2, (256, 256)).astype(jnp.dtype(dtype))
  weight = jax.device_put(np.float32(start) + np.float32(step), sharding(model.mesh, (), ()))
  trainers = project(jnp.eye(256, dtype=dtype), weight, jnp.float32).T
  holder = dataclasses.replace(model.with_decoder(dtype=dtype), variables={"params": weight})
  np.testing.assert_array_equal(np.float32(for_sampling(holder)["params"]), trainers)
  moved = np.asarray(trainers) - np.float32(start)
  assert moved.mean() == pytest.approx(step, rel=0.15) and moved.any() == bool(step)
