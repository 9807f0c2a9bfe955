"""Process-wide settings for our own entry points. A call of the library leaves them unchanged."""

import ctypes
import os
import platform
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.
# The share of a card that JAX may take. Its default of 0.75 would leave 20 GiB of an H100 idle.
GPU_MEMORY_FRACTION = 0.9


def default_compilation_cache() -> Path:
  """Returns the folder in which the command line keeps compiled programs."""
  return Path(os.getenv("XDG_CACHE_HOME") or "~/.cache").expanduser() / "rl4reason" / "compiled"


def configure_process() -> None:
  """Sets up JAX's cache and memory, Hugging Face's libraries and malloc. Call before importing JAX.

  Any setting that the user has already made is kept.
  """
  os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
  os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Such as "torch is missing".
  os.environ.setdefault("ENABLE_RUNTIME_UPTIME_TELEMETRY", "0")  # JAX turns it on for libtpu.
  if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses both names at once.
    os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", str(GPU_MEMORY_FRACTION))
  os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(default_compilation_cache()))
  if "://" in os.environ["JAX_COMPILATION_CACHE_DIR"]:  # XLA's own caches need a local folder.
    os.environ.setdefault("JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES", "none")
  os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
  if _has_glibc() and "glibc.malloc" not in os.getenv("GLIBC_TUNABLES", ""):
    # glibc hands every large array back to the kernel, and a CPU step then faults it in again.
    libc = ctypes.CDLL(None)
    for option, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1), (_M_ARENA_MAX, 1)):
      libc.mallopt(option, value)


def release_free_memory() -> None:
  """Returns the heap's free memory to the kernel, since new arrays may not fit in its gaps."""
  if _has_glibc():
    ctypes.CDLL(None).malloc_trim(0)


def _has_glibc() -> bool:
  return platform.libc_ver()[0] == "glibc"
