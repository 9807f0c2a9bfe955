"""Process-wide settings, made by the command line and by the first use of a public name."""

import ctypes
import functools
import gc
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.
_PYTHONS_OLD_THRESHOLD = 10  # Collections of the middle generation before a full one.
# The share of a card that JAX may take. Its default of 0.75 would leave 20 GiB of an H100 idle.
GPU_MEMORY_FRACTION = 0.9


@functools.cache
def configure_process() -> None:
  """Sets up JAX's memory, Hugging Face's libraries, malloc and `gc`. Call it before JAX starts.

  Any setting that the user has already made is kept.
  """
  os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
  os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Such as "torch is missing".
  os.environ.setdefault("ENABLE_RUNTIME_UPTIME_TELEMETRY", "0")  # JAX turns it on for libtpu.
  if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses both names at once.
    os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", str(GPU_MEMORY_FRACTION))
  if "://" in os.getenv("JAX_COMPILATION_CACHE_DIR", ""):  # XLA's own caches need a local folder.
    os.environ.setdefault("JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES", "none")
  # A full collection walks all of JAX's traces, which would take a sixth of a small model's steps.
  if gc.get_threshold()[2] == _PYTHONS_OLD_THRESHOLD:
    gc.set_threshold(*gc.get_threshold()[:2], 10 * _PYTHONS_OLD_THRESHOLD)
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
