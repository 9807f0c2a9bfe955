"""Isolation for code that a model's output can steer, by bubblewrap."""

import functools
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable

_SCRATCH_BYTES = 2**24
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache")


def sandbox_prefix(readable: Iterable[str]) -> list[str] | None:
  """What to put before a command to isolate it; None if that cannot be done here.

  The command gets no network and sees no other process. It reads only the system's files,
  Python's and `readable`, and writes only to a small /tmp of its own.
  """
  prefix = ["bwrap", "--unshare-all", "--cap-drop", "ALL", "--dev", "/dev", "--chdir", "/"]
  prefix += ["--size", str(_SCRATCH_BYTES), "--tmpfs", "/tmp"]
  python = os.path.dirname(os.path.realpath(sys.executable))
  for path in dict.fromkeys([*_SYSTEM, sys.base_prefix, sys.prefix, python, *readable]):
    prefix += ["--ro-bind-try", path, path]
  prefix += ["--remount-ro", "/dev", "--remount-ro", "/"]
  return prefix if shutil.which("bwrap") and _works(*prefix) else None


@functools.cache
def _works(*prefix: str) -> bool:
  """A container may forbid the namespaces that bubblewrap needs."""
  return subprocess.run([*prefix, sys.executable, "-c", ""], capture_output=True).returncode == 0
