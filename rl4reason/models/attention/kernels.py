"""Chooses the attention kernels, and checks a fused one on the device before its use."""

import functools
import logging
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from rl4reason.devices.properties import is_compile_only
from rl4reason.models.architecture import Architecture
from rl4reason.models.attention import cudnn
from rl4reason.models.attention.blocks import Window
from rl4reason.models.attention.packing import pack
from rl4reason.models.attention.prefix_tree import Kernel, attend_packed
from rl4reason.runtime import hosts

# bfloat16 keeps 8 bits. A wrong mask or a wrong position gives errors of ten times this.
_MAX_ERROR = 0.03
_PACK_TOKENS, _WINDOW = 1024, 16

Checked = Kernel | Literal["cudnn_pages"]  # The latter is for decoding, and the others for packs.

_log = logging.getLogger(__name__)


class KernelCheck(NamedTuple):
  """The result of comparing a kernel with plain attention."""

  passed: bool
  detail: str  # The size of the error, or the exception that the kernel raised.


def best_kernel(mesh: Mesh, arch: Architecture, dtype: str) -> Kernel:
  """Returns the devices' fused kernel if it passes its check on every host, or else "blockwise".

  With several hosts, all must make the first call for a model at the same point.
  """
  device = mesh.devices.flat[0]
  kernel = fused_kernel(device, arch.head_width, dtype)
  if kernel is None:
    return "blockwise"
  heads = arch.heads // arch.kv_heads, arch.head_width, dtype, bool(arch.window)
  return kernel if is_compile_only(device) or _is_trusted(kernel, *heads) else "blockwise"


def reads_pages_fused(mesh: Mesh, arch: Architecture, dtype: str) -> bool:
  """Returns whether decoding takes cuDNN's kernel. It is chosen and checked as in `best_kernel`."""
  device, heads = mesh.devices.flat[0], (arch.heads // arch.kv_heads, arch.head_width, dtype)
  if arch.window or fused_kernel(device, arch.head_width, dtype) != "cudnn":
    return False
  return is_compile_only(device) or _is_trusted("cudnn_pages", *heads)


def fused_kernel(device: Any, head_width: int, dtype: str) -> Kernel | None:
  """Returns the fused kernel that a device offers for such heads, if it has one."""
  if device.platform == "tpu":
    return "pallas"
  return "cudnn" if device.platform == "gpu" and cudnn.supports(device, head_width, dtype) else None


def check_kernel(
  kernel: Checked, repeats: int, head_width: int, dtype: str, slides: bool = False
) -> KernelCheck:
  """Compares a kernel's output and gradients with those of plain attention, on one local device.

  Args:
    kernel: the kernel's name.
    repeats: the number of query heads that share a key-value head.
    head_width: the width of a head.
    dtype: that of the kernel's inputs. Plain attention runs in float32.
    slides: whether to check it with a sliding window as well.
  """
  windows = [Window(np.True_, _WINDOW), Window(np.False_, _WINDOW)] if slides else [None]
  try:
    with jax.set_mesh(None):
      if kernel == "cudnn_pages":
        error = _largest_error_on_pages(repeats, head_width, dtype)
      else:
        error = float(
          np.max([_largest_error(kernel, repeats, head_width, dtype, x) for x in windows])
        )
  except Exception as failure:  # A kernel may fail in tracing, in the compiler or in the driver.
    return KernelCheck(False, f"it raised {failure!r:.300}")
  detail = f"it differs from plain attention by {error:.2g} of the largest value"
  return KernelCheck(bool(error < _MAX_ERROR), detail)


@functools.cache
def _is_trusted(kernel: Checked, *shape: Any) -> bool:
  with jax.set_mesh(None):
    checks = hosts.gather(check_kernel(kernel, *shape))
  failures = [check.detail for check in checks if not check.passed]
  if failures:
    message = "The %s attention kernel failed its check (%s). A slower one takes its place."
    _log.warning(message, kernel, failures[0])
  return not failures


def _largest_error(
  kernel: Kernel, repeats: int, head_width: int, dtype: str, window: Window | None
) -> float:
  """Returns the largest error in the output or a gradient, relative to its largest entry."""
  rng = np.random.default_rng(0)
  prompts = [rng.integers(10**6, size=n) for n in (200, 77)]
  rows = [np.append(x, rng.integers(10**6, size=n)) for x in prompts for n in (9, 60, 270)]
  packs = pack([rows], _PACK_TOKENS, kernel)
  visible = np.eye(_PACK_TOKENS, dtype=bool)
  for path in packs.paths[0]:
    too_far = np.tri(len(path), k=-window.size, dtype=bool) if window and window.applies else False
    visible[np.ix_(path, path)] |= np.tri(len(path), dtype=bool) ^ too_far
  is_real = (np.arange(_PACK_TOKENS) < packs.count)[:, None, None]
  q, d_out = rng.normal(size=(2, 1, 2, _PACK_TOKENS, repeats, head_width)).astype(jnp.bfloat16)
  k, v = rng.normal(size=(2, 1, 2, _PACK_TOKENS, head_width)).astype(jnp.bfloat16)

  def plain(q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array) -> jax.Array:
    scores = jnp.einsum("bktrh,bksh->bktrs", q, k, precision="highest") * head_width**-0.5
    weights = jax.nn.softmax(jnp.where(visible[:, None], scores, -jnp.inf))
    return jnp.einsum("bktrs,bksh->bktrh", weights, v, precision="highest")

  def outputs(attend: Callable[..., jax.Array], mask: Any, dtype: str) -> list[np.ndarray]:
    def forward_and_backward(mask: Any, d_out: jax.Array, *qkv: jax.Array) -> Any:
      out, pull_back = jax.vjp(lambda *x: jnp.where(is_real, attend(*x, mask), 0), *qkv)
      return out, *pull_back(d_out)

    results = jax.jit(forward_and_backward)(mask, *(x.astype(dtype) for x in (d_out, q, k, v)))
    return [np.asarray(x, np.float32) for x in results]

  found = outputs(functools.partial(attend_packed, window=window), packs.prefix_tree, dtype)
  pairs = zip(found, outputs(plain, visible, "float32"), strict=True)
  return float(np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs]))


def _largest_error_on_pages(repeats: int, head_width: int, dtype: str) -> float:
  """Returns the largest error in the outputs, relative to the largest, or in a log-denominator."""
  rng, counts = np.random.default_rng(0), np.array([1, 2, 63, 64, 65, 127, 128], np.int32)
  q, k, v = (
    rng.normal(size=(2, len(counts), size, head_width)).astype(jnp.dtype(dtype))
    for size in (repeats, counts.max(), counts.max())
  )
  out, log_totals = map(np.float32, jax.jit(cudnn.attend_to_pages)(q, k, v, counts))
  q, k, v = (x.astype(np.float32) for x in (q, k, v))
  scores = q @ k.swapaxes(2, 3) * head_width**-0.5
  weights = np.exp(scores) * (np.arange(counts.max()) < counts[:, None, None])
  expected = weights @ v / weights.sum(-1, keepdims=True)
  errors = np.abs(out - expected).max() / np.abs(expected).max()
  return float(np.maximum(errors, np.abs(log_totals - np.log(weights.sum(-1))).max()))
