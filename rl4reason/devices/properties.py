"""Checks and describes the devices, and gives their memory, speed and bandwidth."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from rl4reason.devices import hardware
from rl4reason.runtime import hosts
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.process import GPU_MEMORY_FRACTION

_MOST_CPU_BYTES = 5 * 2**30


class Chip(NamedTuple):
  """The specifications of one accelerator, as its maker publishes them."""

  gib: float  # Its memory in GiB, without what the system keeps.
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
  "L40S": Chip(44, 362e12, 864e9),
  "L40": Chip(44, 181e12, 864e9),
  "L4": Chip(22, 121e12, 300e9),
  "Tesla T4": Chip(14.5, 65e12, 320e9),  # Its rate is that of float16.
}


def chip_of(device: Any) -> Chip | None:
  """Returns the specifications of a JAX device, or None if its kind is not listed."""
  return next((chip for kind, chip in _CHIPS.items() if kind in device.device_kind), None)


def check_devices() -> str:
  """Starts JAX's backend, and returns a description such as "4 x TPU v5 lite, 15.7 GiB each".

  Raises:
    UserError: if the machine has an accelerator that JAX cannot use, or if it is one of several
      hosts that have not been connected.
  """
  try:
    devices, cause = jax.devices(), ""
  except RuntimeError as error:
    devices, cause = [], str(error).partition("\n")[0][:300]
  attached = hardware.attached_accelerator()
  if not devices or (attached and devices[0].platform == "cpu"):
    causes = hardware.version_conflicts() or [cause or "JAX's warnings above give the cause"]
    raise UserError(
      f"JAX cannot use this machine's {(attached or 'device').upper()}. {'. '.join(causes)}. "
      "To run on the CPU instead, set JAX_PLATFORMS=cpu."
    )
  if jax.process_count() > hosts.count():
    raise UserError(
      f"This machine is one of {jax.process_count()} hosts, which would all write the workdir. "
      "Start them with `python -m launch.tpu_vm`, or give each --hosts, --host-id and "
      "--coordinator. From Python, call jax.distributed.initialize first."
    )
  gib, where = _local_memory_bytes() / 2**30, f" on {hosts.count()} hosts" * (hosts.count() > 1)
  return f"{len(devices)} x {devices[0].device_kind}{where}, {gib:.1f} GiB each"


def is_compile_only(device: Any) -> bool:
  """Returns whether a device only stands for hardware that this machine lacks, as in a plan."""
  return device.platform not in ("cpu", jax.default_backend())


def memory_bytes(mesh: Mesh) -> int:
  """Returns the memory that JAX may use on one device, which is the same on every host.

  CPU devices each count an equal share of the machine's memory.
  """
  device = mesh.devices.flat[0]
  if is_compile_only(device) and (chip := chip_of(device)):
    return int(chip.gib * 2**30 * (GPU_MEMORY_FRACTION if device.platform == "gpu" else 1))
  return _local_memory_bytes()


def _local_memory_bytes() -> int:
  if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
    return limit
  return host_memory_bytes() // jax.local_device_count()


def host_memory_bytes() -> int:
  """Returns the memory of this machine itself."""
  return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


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


def fastest_dtype(device: Any) -> str:
  """Returns the dtype in which a device multiplies matrices fastest."""
  if device.platform == "cpu":
    info = Path("/proc/cpuinfo")
    return "bfloat16" if info.exists() and "avx512_bf16" in info.read_text() else "float32"
  # NVIDIA's cards have bfloat16 from compute capability 8.0. A T4 or a V100 has only float16.
  major = str(getattr(device, "compute_capability", "")).partition(".")[0]
  return {"5": "float32", "6": "float32", "7": "float16"}.get(major, "bfloat16")
