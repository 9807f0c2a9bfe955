"""Runs a script that needs files and processes in the sandbox, and watches all that it starts."""

import collections
import contextlib
import dataclasses
import json
import os
import stat
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import IO

from rl4reason.runtime import sandbox
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.settings import Count, Positive

_HOME, _SCRIPT = "/sandbox", "solution.py"
_SHARED_BYTES, _MOST_FILES = 2**26, 100_000
_POLL_SECONDS, _POLLS_PER_WALK = 0.05, 10
_BWRAPS = 2  # Processes that are the sandbox's own.


@dataclasses.dataclass(frozen=True)
class Ran:
  fault: str | None  # What ended it, unless it ended well.
  output: str  # As untrusted as the script.
  product: bytes | None  # The file that it was to write.
  seconds: float


@dataclasses.dataclass(slots=True)
class ScriptLimits:
  """Each is for the script together with the processes that it starts."""

  seconds: Positive = 600.0
  memory_bytes: Count = 2**32
  processes: Count = 32
  threads: Count = 1  # That numerical libraries are told to use.
  output_bytes: Count = 2**20
  disk_bytes: Count = 2**30

  def check(self) -> None:
    if not sandbox.sandbox_prefix([sandbox.CONFINED]):
      raise UserError(
        "Scripts run in a sandbox, and bubblewrap is missing or may not make namespaces here. "
        "Install it (apt install bubblewrap)."
      )

  def run(self, source: str, inputs: Mapping[str, Path], product: str) -> Ran:
    """Runs in a new folder that holds `inputs` under input/, read-only, and is then deleted."""
    started = time.monotonic()
    with (
      tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name,
      tempfile.TemporaryFile() as output,
    ):
      folder = Path(name).resolve()
      for part in ("working", os.path.dirname(product)):
        (folder / part).mkdir(exist_ok=True)
      (folder / _SCRIPT).write_text(source, errors="replace")
      fault = self._watched(self._command(folder, inputs), folder, output)
      output.seek(0)
      text = output.read(self.output_bytes).decode(errors="replace")
      return Ran(fault, text, _plain_file(folder / product), time.monotonic() - started)

  def _command(self, folder: Path, inputs: Mapping[str, Path]) -> list[str]:
    mounts = ["--size", str(_SHARED_BYTES), "--tmpfs", "/dev/shm", "--bind", str(folder), _HOME]
    mounts += ["--tmpfs", f"{_HOME}/input"]
    for name, path in inputs.items():
      mounts += ["--ro-bind", str(path), f"{_HOME}/input/{name}"]
    mounts += ["--remount-ro", f"{_HOME}/input"]
    limits = {"RLIMIT_DATA": self.memory_bytes, "RLIMIT_FSIZE": self.disk_bytes, "RLIMIT_CORE": 0}
    prefix = sandbox.sandbox_prefix([sandbox.CONFINED, "/usr/bin", "/bin"], mounts, _HOME)
    assert prefix
    python = [sys.executable, "-P", "-s", "-B"]
    return [*prefix, "--die-with-parent", *python, sandbox.CONFINED, json.dumps(limits), _SCRIPT]

  def _watched(self, command: list[str], folder: Path, output: IO[bytes]) -> str | None:
    """The script's processes have a namespace of their own, so they all end with the first."""
    threads = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"), str(self.threads))
    env = (
      sandbox.bare_environment() | threads | dict.fromkeys(("HOME", "TMPDIR"), f"{_HOME}/working")
    )
    deadline, polls = time.monotonic() + self.seconds, 0
    with subprocess.Popen(
      command,
      stdin=subprocess.DEVNULL,
      stdout=output,
      stderr=output,
      env=env,
      start_new_session=True,
    ) as process:
      try:
        while True:
          with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_POLL_SECONDS)
          (count, memory), polls = _usage(process.pid), polls + 1
          ended, printed = process.returncode is not None, os.fstat(output.fileno()).st_size
          walks, late = ended or polls % _POLLS_PER_WALK == 0, time.monotonic() > deadline
          faults = {
            f"it printed over {self.output_bytes:,} bytes": printed > self.output_bytes,
            f"it started over {self.processes} processes": count - _BWRAPS > self.processes,
            f"it used over {self.memory_bytes:,} bytes of memory": memory > self.memory_bytes,
            f"it wrote over {self.disk_bytes:,} bytes of files": walks and self._is_full(folder),
            f"it ended with status {process.returncode}": process.returncode,
            f"it ran for over {self.seconds:g} seconds": late and not ended,
          }
          fault = next((text for text, found in faults.items() if found), None)
          if fault or ended:
            return fault
      finally:
        process.kill()

  def _is_full(self, folder: Path) -> bool:
    total = 0
    for parent, folders, files in os.walk(folder):
      for name in folders + files:
        with contextlib.suppress(OSError):
          total += max(os.lstat(os.path.join(parent, name)).st_size, self.disk_bytes // _MOST_FILES)
        if total > self.disk_bytes:
          return True
    return False


def _usage(root: int) -> tuple[int, int]:
  """The processes from `root` down, and their resident bytes."""
  children, pages = collections.defaultdict[int, list[int]](list), {}
  for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
    with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as file:
      fields = file.read().rpartition(b")")[2].split()
      pages[pid] = int(fields[21])
      children[int(fields[1])].append(pid)
  family = [root]
  for pid in family:
    family += children.pop(pid, [])
  return len(family), sum(pages.get(pid, 0) for pid in family) * os.sysconf("SC_PAGE_SIZE")


def _plain_file(path: Path) -> bytes | None:
  """A link would be followed with our rights, to what the script may not see."""
  with contextlib.suppress(OSError):
    parent = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
      opened = os.open(path.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
    finally:
      os.close(parent)
    with open(opened, "rb") as file:
      return file.read() if stat.S_ISREG(os.fstat(opened).st_mode) else None
  return None
