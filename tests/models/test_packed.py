"""Every kernel against whole sequences, each attended on its own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rl4reason.devices.mesh import put_batch
from rl4reason.models.attention import kernels
from rl4reason.models.attention.packing import divide, pack
from rl4reason.models.attention.prefix_tree import attend_packed
from tests import tiny

KERNELS = ["blockwise", "pallas", "cudnn"]


@pytest.fixture(autouse=True)
def xla_in_place_of_cudnn(monkeypatch):
  """XLA implements the same call, so the layout around cuDNN's kernel can be tested on a CPU."""
  real = jax.nn.dot_product_attention
  monkeypatch.setattr(
    jax.nn, "dot_product_attention", lambda *x, implementation, **options: real(*x, **options)
  )


def sequences(seed):
  """A preamble, two prompts, and rows that cross blocks, end inside another, or stand apart."""
  rng = np.random.default_rng(seed)
  preamble, *prompts = (rng.integers(0, 1000, n) for n in (70, 75, 9))
  rows = [
    np.concatenate([preamble, prompt, rng.integers(0, 1000, n)])
    for prompt in prompts
    for n in (0, 5, 80)
  ]
  return [*rows, rows[1], rng.integers(0, 1000, 30)]


def plain(q, k, v, packs):
  width = q.shape[-1]
  visible = np.tile(np.eye(q.shape[2], dtype=bool), (len(q), 1, 1))
  for b, paths in enumerate(packs.paths):
    for path in paths:
      visible[b][np.ix_(path, path)] |= np.tri(len(path), dtype=bool)
  scores = jnp.einsum("bktrh,bksh->bktrs", q, k) / width**0.5
  weights = jax.nn.softmax(jnp.where(visible[:, None, :, None], scores, -jnp.inf))
  return jnp.einsum("bktrs,bksh->bktrh", weights, v)


def compare(kernel, mesh, dtype, tolerance):
  packs, rng = pack([sequences(0), sequences(1)[:4]], 384, kernel), np.random.default_rng(0)
  q, weights = rng.normal(size=(2, 2, 2, 384, 3, 16)).astype(np.float32)
  k, v = rng.normal(size=(2, 2, 2, 384, 16)).astype(np.float32)
  real = np.arange(384) <= np.array([max(p.max() for p in lane) for lane in packs.paths])[:, None]
  real = real[:, None, :, None, None]

  def outputs(attend, layout):
    out, pull = jax.vjp(lambda *x: attend(*x, layout).astype(jnp.float32) * real, q, k, v)
    return out, pull(weights)

  def fused(q, k, v, prefix_tree):
    return attend_packed(q.astype(dtype), k.astype(dtype), v.astype(dtype), prefix_tree)

  with jax.set_mesh(mesh):
    found = jax.jit(lambda prefix_tree: outputs(fused, prefix_tree))(
      put_batch(mesh, packs.prefix_tree)
    )
  # Under jit, XLA would spend most of a minute folding these constants.
  tiny.assert_trees_close(found, outputs(plain, packs), tolerance)


@pytest.mark.parametrize("kernel", KERNELS)
def test_values_and_gradients_are_those_of_plain_attention(kernel):
  compare(kernel, tiny.mesh(1, 2, 2), "float32", 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", KERNELS)
def test_bfloat16_is_close(kernel):
  compare(kernel, tiny.mesh(), "bfloat16", 0.03)


def test_memory_grows_linearly_with_length():
  def temporary_bytes(length):
    prefix_tree = pack([[np.arange(length)]], length, "blockwise").prefix_tree
    q, k = (jax.ShapeDtypeStruct((1, 2, length, *x), jnp.float32) for x in [(2, 16), (16,)])
    gradient = jax.grad(lambda *inputs: (attend_packed(*inputs) ** 2).sum(), (0, 1, 2))
    return (
      jax.jit(gradient).lower(q, k, k, prefix_tree).compile().memory_analysis().temp_size_in_bytes
    )

  assert temporary_bytes(40_960) < 11 * temporary_bytes(4096)


def test_the_pallas_kernel_lowers_for_a_tpu_in_bfloat16():
  packs = pack([[np.arange(200)]], 256, "pallas")
  q, kv = jnp.zeros((1, 2, 256, 2, 128), jnp.bfloat16), jnp.zeros((1, 2, 256, 128), jnp.bfloat16)
  gradient = jax.grad(lambda *x: attend_packed(*x, packs.prefix_tree).sum(dtype=float), (0, 1, 2))
  lowered = jax.jit(gradient).trace(q, kv, kv).lower(lowering_platforms=("tpu",))
  assert "tpu_custom_call" in lowered.as_text()


@pytest.mark.parametrize("fault", [None, "sees the future", "raises", "NaN"])
def test_a_fused_kernel_is_used_only_if_it_passes_its_check(model, monkeypatch, caplog, fault):
  working = jax.nn.dot_product_attention

  def attention(*inputs, **options):
    if fault == "raises":
      raise RuntimeError("No execution plans support the graph.")
    out = working(*inputs, **options | {"is_causal": fault != "sees the future"})
    return out * np.nan if fault == "NaN" else out

  monkeypatch.setattr(jax.nn, "dot_product_attention", attention)
  monkeypatch.setattr(kernels, "fused_kernel", lambda *_: "cudnn")
  kernels._is_trusted.cache_clear()
  with jax.set_mesh(tiny.mesh(fsdp=2)):  # The learner asks from within its mesh.
    assert model.kernel == ("blockwise" if fault else "cudnn")
  assert ("failed its check" in caplog.text) == bool(fault)
  kernels._is_trusted.cache_clear()


def test_uneven_lengths_give_cudnn_few_shapes(model):
  rng, shapes = np.random.default_rng(0), set()
  for _ in range(3):
    prompts = [rng.integers(10**6, size=200) for _ in range(32)]
    lengths = 2500 * np.exp(rng.normal(0, 0.7, (32, 1)) + rng.normal(0, 0.55, (32, 8)))
    rows = [
      np.append(prompt, rng.integers(10**6, size=min(int(n), 8192)))
      for prompt, own in zip(prompts, lengths, strict=True)
      for n in own
    ]
    members, size = divide(rows, model.decoder.arch, "cudnn", tokens=16_384, rows=64, shards=1)
    for own in members:
      places = pack([[rows[i] for i in own]], size, "cudnn").prefix_tree.paths.places
      assert places.size <= 8 * size
      shapes.add((size, *places.shape))
  assert len(shapes) <= 8
