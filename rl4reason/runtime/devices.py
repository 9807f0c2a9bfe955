"""The memory, speed and bandwidth of accelerators, as their makers publish them."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from rl4reason.runtime import hosts

_MOST_CPU_BYTES = 5 * 2**30


class Chip(NamedTuple):
  """The specifications of one accelerator."""

  gib: float  # The memory that a program may use, in GiB.
  flops: float  # Peak dense bfloat16 operations per second.
  bandwidth: float  # Memory bandwidth, in bytes per second.


# The keys are substrings of JAX's `device_kind`. The first match wins, so their order matters.
_CHIPS = {
  "TPU v4": Chip(30.75, 275e12, 1.2e12),
  "TPU v5 lite": Chip(15.75, 197e12, 819e9),
  "TPU v5": Chip(95, 459e12, 2.765e12),
  "TPU v6 lite": Chip(31.25, 918e12, 1.64e12),
  "H200": Chip(139, 989e12, 4.8e12),
  "H100 PCIe": Chip(79, 756e12, 2e12),
  "H100 NVL": Chip(93, 835e12, 3.9e12),
  "H100": Chip(79, 989e12, 3.35e12),
  "A100-SXM4-80GB": Chip(79, 312e12, 2.039e12),
  "A100-SXM4-40GB": Chip(39, 312e12, 1.555e12),
}


def chip_of(device: Any) -> Chip | None:
  """Returns the specifications of a JAX device, or None if its kind is not listed."""
  return next((chip for kind, chip in _CHIPS.items() if kind in device.device_kind), None)


def memory_bytes(mesh: Mesh) -> int:
  """Returns the memory of one device, which is the same on every host.

  CPU devices each count an equal share of the machine's memory.
  """
  device = mesh.devices.flat[0]
  if chip := chip_of(device):
    return int(chip.gib * 2**30)
  if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
    return limit
  return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // jax.local_device_count()


def free_memory_bytes(mesh: Mesh) -> int:
  """Returns the memory that new arrays may take on each device, as all the hosts agree on it.

  It is rounded down coarsely, so that a resumed run finds the same amount. A CPU shares its memory
  with other programs, and so offers a fixed part of it.
  """
  stats = mesh.local_devices[0].memory_stats() or {}
  if limit := stats.get("bytes_limit"):
    free = (limit - stats["bytes_in_use"]) // (limit // 32) * (limit // 32)
  else:
    free = min(memory_bytes(mesh) // 3, _MOST_CPU_BYTES)
  return min(hosts.gather(free))


def has_fast_bfloat16(device: Any) -> bool:
  """Returns whether a device has instructions that multiply bfloat16 matrices."""
  if device.platform == "cpu":
    info = Path("/proc/cpuinfo")
    return info.exists() and "avx512_bf16" in info.read_text()
  # NVIDIA's cards have them from compute capability 8.0, which a T4 or a V100 lacks.
  capability = str(getattr(device, "compute_capability", ""))
  return not capability.startswith(("5.", "6.", "7."))
