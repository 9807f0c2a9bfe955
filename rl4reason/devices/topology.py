"""Describes GPUs and TPU slices to the compiler, so that it can compile without the hardware."""

import contextlib
import importlib.util
import math
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies

from rl4reason.devices.hardware import installed_versions
from rl4reason.runtime.errors import UserError


class _Card(NamedTuple):
  """What XLA needs to know of an NVIDIA card, from the maker's data sheet."""

  name: str
  capability: tuple[int, int]
  cores: int  # Streaming multiprocessors.
  units: int  # Float32 units of a core.
  threads: int  # Of a core.
  shared_kib: int  # Of a core.
  cache_mib: int
  gigahertz: float
  bandwidth: float
  gib: int


_CARDS = {
  "h100": _Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 128, 2048, 228, 50, 1.98, 3.35e12, 80),
  "a100-80gb": _Card("NVIDIA A100-SXM4-80GB", (8, 0), 108, 64, 2048, 164, 40, 1.41, 2.039e12, 80),
  "a100-40gb": _Card("NVIDIA A100-SXM4-40GB", (8, 0), 108, 64, 2048, 164, 40, 1.41, 1.555e12, 40),
  "l4": _Card("NVIDIA L4", (8, 9), 58, 128, 1536, 100, 48, 2.04, 300e9, 24),
  "t4": _Card("Tesla T4", (7, 5), 40, 64, 1024, 64, 4, 1.59, 320e9, 16),
}
# For each TPU generation: its name in TPU_ACCELERATOR_TYPE, a slice's axes, and a chip's cores.
_GENERATIONS = {
  "v4": ("v4", 3, 2),
  "v5e": ("v5litepod", 2, 1),
  "v5p": ("v5p", 3, 2),
  "v6e": ("v6e", 2, 1),
}
_MAX_CHIPS = 8960
_CUDNN = 9, 29


@contextlib.contextmanager
def compile_only_devices(topology: str) -> Iterator[list[Any]]:
  """Yields the devices of "h100:8" or "v5e:8x8". They can be compiled for, but run nothing."""
  kind, colon, grid = topology.lower().partition(":")
  is_grid = re.fullmatch(r"\d{1,4}(x\d{1,4})*", grid)
  sizes = list(map(int, grid.split("x"))) if is_grid else [0 if colon else 1]
  axes = 1 if kind in _CARDS else _GENERATIONS[kind][1] if kind in _GENERATIONS else 0
  if len(sizes) != axes or not 0 < math.prod(sizes) <= _MAX_CHIPS:
    raise UserError(
      f"There is no topology '{topology}'. Write one of {', '.join(_CARDS)}, with :N for several, "
      f"or a slice such as v5e:8x8, v6e:4x4, v4:2x2x4 or v5p:4x4x4, of at most {_MAX_CHIPS} chips."
    )
  try:
    devices = _gpus(_CARDS[kind], sizes[0]) if kind in _CARDS else _tpus(kind, sizes)
  except RuntimeError as error:
    raise UserError(f"The compiler refuses '{topology}': {str(error)[:300]}") from None
  jax.config.update("jax_enable_compilation_cache", False)  # Reading it needs real devices.
  with assuming_cudnn():
    yield devices


def assuming_cudnn() -> contextlib.AbstractContextManager[Any]:
  """Lets JAX trace cuDNN's attention without the library, which it asks only for its version."""
  target = "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version"
  return mock.patch(target, lambda: _CUDNN[0] * 10_000 + _CUDNN[1] * 100)


def _tpus(generation: str, sizes: list[int]) -> list[Any]:
  if not importlib.util.find_spec("libtpu"):
    raise UserError("A plan for a TPU needs its compiler. Run: pip install 'rl4reason[tpu]'")
  name, _, cores = _GENERATIONS[generation]
  os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # Or libtpu would ask a cloud metadata server.
  os.environ["TPU_ACCELERATOR_TYPE"] = f"{name}-{cores * math.prod(sizes)}"
  os.environ["TPU_WORKER_HOSTNAMES"] = "localhost"
  topology = f"{generation}:{'x'.join(map(str, sizes))}"
  return list(topologies.get_topology_desc(topology, "tpu").devices)


def _gpus(card: _Card, count: int) -> list[Any]:
  versions = installed_versions()
  if not any("cuda" in name for name in versions):
    raise UserError(
      "A plan for a GPU needs its compiler, which runs on Linux without a card. "
      f"Run: pip install jax-cuda13-plugin=={versions['jaxlib']} nvidia-cuda-nvcc"
    )
  (major, minor), shared = card.capability, card.shared_kib * 1024
  extension = "feature_extension: ACCELERATED_FEATURES" if major == 9 else ""
  fields = {
    "name": f'"{card.name}"',
    "cuda_compute_capability": f"{{ major: {major} minor: {minor} {extension} }}",
    "core_count": card.cores,
    "fpus_per_core": card.units,
    "threads_per_core_limit": card.threads,
    "shared_memory_per_core": shared,
    "shared_memory_per_block_optin": shared - 1024 * (major >= 8),
    "l2_cache_size": card.cache_mib * 2**20,
    "clock_rate_ghz": card.gigahertz,
    "memory_bandwidth": int(card.bandwidth),
    "device_memory_size": card.gib * 2**30,
    # The rest are the same on all these cards.
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "shared_memory_per_block": 48 * 1024,
    **{f"registers_per_{unit}_limit": 2**16 for unit in ("core", "block")},
    **{f"thread_dim_limit_{axis}": 64 if axis == "z" else 1024 for axis in "xyz"},
    **{f"block_dim_limit_{axis}": 2**31 - 1 if axis == "x" else 2**16 - 1 for axis in "xyz"},
    **{f"{part}_version": '"13.0.0"' for part in ("driver", "runtime")},
    "dnn_version": f'"{_CUDNN[0]}.{_CUDNN[1]}.0"',
  }
  info = " ".join(f"{name}: {value}" for name, value in fields.items())
  target = (
    f'gpu_device_info {{ {info} }} platform_name: "CUDA" device_description_str: "{card.name}" '
    f"dnn_version_info {{ major: {_CUDNN[0]} minor: {_CUDNN[1]} }}"
  )
  found = topologies.get_topology_desc(
    card.name, "cuda", target_config=target, topology=f"1x1x{count}"
  )
  return list(found.devices)
