"""Every kernel against whole sequences, each attended on its own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rl4reason.models.packed.prefix_tree import attend_packed
from rl4reason.runtime.mesh import put_batch
from rl4reason.sampling.packing import pack
from tests import tiny

KERNELS = ["blockwise", "pallas", "cudnn"]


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
