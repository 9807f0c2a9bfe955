"""Finds this machine's accelerator and the packages that drive it, without importing JAX.

It needs only the standard library, so installers run it as a script to learn which extra to
install. It then prints "cuda", "cuda12", "tpu" or nothing.
"""

from __future__ import annotations

import importlib.metadata
import os
import re
from pathlib import Path

_ROOT = Path("/")
_GOOGLE, _NVIDIA = "0x1ae0", "0x10de"  # PCI vendors.
# The PCI devices of Maxwell, Pascal and Volta. The gaps hold audio devices and NVLink's switches.
_BEFORE_TURING = {*range(0x1340, 0x1800), *range(0x1B00, 0x1E00)}
_TPUS = {"0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}  # PCI devices, v3 to 7x.
_OLDEST_DRIVERS = {12: 525, 13: 580}  # For each major version of CUDA.
_PACKAGES = ("jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda13-plugin", "libtpu")


def attached_accelerator() -> str | None:
  """Returns "gpu" or "tpu" if the machine has one that this process was not told to leave alone."""
  if os.getenv("JAX_PLATFORMS") == "cpu" or os.getenv("JAX_PLATFORM_NAME") == "cpu":
    return None
  if any(vendor == _GOOGLE and device in _TPUS for vendor, device in _pci_devices()):
    return "tpu"
  is_hidden = os.getenv("CUDA_VISIBLE_DEVICES") in ("", "-1")
  in_wsl = (_ROOT / "usr/lib/wsl/lib/libcuda.so.1").exists()
  return "gpu" if not is_hidden and (in_wsl or any(_ROOT.glob("dev/nvidia[0-9]*"))) else None


def nvidia_driver() -> int | None:
  """Returns the major version of NVIDIA's driver, if it is known."""
  file = _ROOT / "proc/driver/nvidia/version"
  found = re.search(r" (\d{3,})\.\d+", file.read_text()) if file.exists() else None
  return int(found[1]) if found else None


def needed_extra() -> str | None:
  """Returns the extra of rl4reason that drives this machine's accelerator, if it has one."""
  if (accelerator := attached_accelerator()) != "gpu":
    return accelerator
  # CUDA 12 also runs on newer drivers, so it is the safe choice for an unknown one.
  is_new = (nvidia_driver() or 0) >= _OLDEST_DRIVERS[13] and not _has_card_before_turing()
  return "cuda" if is_new else "cuda12"


def _has_card_before_turing() -> bool:
  """Returns whether a GPU is older than compute capability 7.5, which CUDA 13 needs."""
  return any(
    vendor == _NVIDIA and int(device, 16) in _BEFORE_TURING for vendor, device in _pci_devices()
  )


def _pci_devices() -> list[tuple[str, str]]:
  """Returns the vendor's and the device's id of each PCI device."""
  files = _ROOT.glob("sys/bus/pci/devices/*/device")
  return [(x.with_name("vendor").read_text().strip(), x.read_text().strip()) for x in files]


def installed_versions() -> dict[str, str]:
  """Returns the versions of jax, jaxlib and any installed accelerator plugins, by package."""
  found = {
    name: next(iter(importlib.metadata.distributions(name=name)), None) for name in _PACKAGES
  }
  return {name: package.version for name, package in found.items() if package}


def version_conflicts() -> list[str]:
  """Returns a sentence for each mismatch among jax, its plugins, the driver and the hardware."""
  versions, accelerator, conflicts = installed_versions(), attached_accelerator(), []
  plugins = {n: name for n in _OLDEST_DRIVERS if (name := f"jax-cuda{n}-plugin") in versions}
  for cuda, name in plugins.items():
    if versions[name] != versions.get("jaxlib"):
      conflicts.append(
        f"{name} is {versions[name]}, and jaxlib is {versions.get('jaxlib')}. "
        f"Run: pip install 'jax[cuda{cuda}]=={versions.get('jax')}'"
      )
    if (driver := nvidia_driver()) and driver < _OLDEST_DRIVERS[cuda]:
      conflicts.append(
        f"{name} needs NVIDIA's driver {_OLDEST_DRIVERS[cuda]} or newer, and this is {driver}. "
        "Upgrade the driver"
        + ", or replace the plugin with: pip install 'jax[cuda12]'"
        * (cuda > 12)
      )
  if 13 in plugins and _has_card_before_turing():
    conflicts.append(
      f"{plugins[13]} needs compute capability 7.5, and a GPU here is older. "
      "Replace the plugin with: pip install 'jax[cuda12]'"
    )
  if len(plugins) > 1:
    conflicts.append("Both of jax's CUDA plugins are installed. Uninstall one, with its -pjrt")
  if (accelerator == "gpu" and not plugins) or (accelerator == "tpu" and "libtpu" not in versions):
    conflicts.append(
      f"JAX has no plugin for this {accelerator.upper()}. "
      f"Run: pip install 'rl4reason[{needed_extra()}]'"
    )
  elif accelerator == "tpu" and not versions["libtpu"].startswith(wanted := _wanted_libtpu()):
    conflicts.append(
      f"libtpu is {versions['libtpu']}, and this jax is built for {wanted}. "
      f"Run: pip install 'jax[tpu]=={versions.get('jax')}'"
    )
  return conflicts


def _wanted_libtpu() -> str:
  found = re.search(r"libtpu==([\d.]*\d)", " ".join(importlib.metadata.requires("jax") or ()))
  return found[1] if found else ""


if __name__ == "__main__":
  print(needed_extra() or "")
