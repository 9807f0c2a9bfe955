"""Runs a sandboxed script that may write files and start processes, and limits their total use."""

import collections
import contextlib
import dataclasses
import glob
import json
import os
import re
import stat
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from rl4reason.runtime.errors import UserError
from rl4reason.runtime.settings import Count, Positive
from rl4reason.sandbox import programs

_HOME, _SCRIPT = "/sandbox", "solution.py"
_SHARED_BYTES, _MAX_FILES = 2**26, 100_000
_POLL_SECONDS, _POLLS_PER_WALK = 0.05, 10
_SANDBOX_PROCESSES = 2  # Bubblewrap's own processes, which do not count against the script's limit.


@dataclasses.dataclass(frozen=True)
class Ran:
  """The result of running a script."""

  fault: str | None  # Why the script failed or was killed, or None if it succeeded.
  output: str  # What it wrote to stdout and stderr. It is as untrusted as the script.
  product: bytes | None  # The contents of the file that it was asked to write, if it did.
  seconds: float


@dataclasses.dataclass(slots=True)
class ScriptLimits:
  """Resource limits, each of which covers a script together with the processes that it starts."""

  seconds: Positive = 600.0
  memory_bytes: Count = 2**32
  processes: Count = 32
  threads: Count = 1  # How many threads numerical libraries are told to use.
  output_bytes: Count = 2**20
  disk_bytes: Count = 2**30

  def check(self) -> None:
    """Raises a `UserError` if the sandbox cannot be used on this machine."""
    if obstacle := programs.sandbox_obstacle():
      raise UserError(f"Scripts run in a sandbox. {obstacle}")

  def run(self, source: str, inputs: Mapping[str, Path], product: str) -> Ran:
    """Runs a script in a temporary folder, which is deleted afterwards.

    Args:
      source: the script's Python code.
      inputs: the paths to mount read-only under input/, by the names that they get there.
      product: the relative path of the file that the script should write.
    """
    started = time.monotonic()
    with (
      tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name,
      tempfile.TemporaryFile() as output,
    ):
      folder = Path(name).resolve()
      for part in ("working", os.path.dirname(product)):
        (folder / part).mkdir(exist_ok=True)
      (folder / _SCRIPT).write_text(source, errors="replace")
      fault = self._run_and_monitor(self._command(folder, inputs), folder, output)
      output.seek(0)
      text = output.read(self.output_bytes).decode(errors="replace")
      return Ran(fault, text, _read_regular_file(folder / product), time.monotonic() - started)

  def _command(self, folder: Path, inputs: Mapping[str, Path]) -> list[str]:
    mounts = [*programs.scratch_mount("/dev/shm", _SHARED_BYTES), "--bind", str(folder), _HOME]
    mounts += ["--tmpfs", f"{_HOME}/input"]
    for name, path in inputs.items():
      mounts += ["--ro-bind", str(path), f"{_HOME}/input/{name}"]
    mounts += ["--remount-ro", f"{_HOME}/input"]
    limits = {"RLIMIT_DATA": self.memory_bytes, "RLIMIT_FSIZE": self.disk_bytes, "RLIMIT_CORE": 0}
    prefix = programs.sandbox_prefix([programs.CONFINED, "/usr/bin", "/bin"], mounts, _HOME)
    assert prefix
    python = [sys.executable, "-P", "-s", "-B"]
    return [*prefix, "--die-with-parent", *python, programs.CONFINED, json.dumps(limits), _SCRIPT]

  def _run_and_monitor(self, command: list[str], folder: Path, output: IO[bytes]) -> str | None:
    """Runs `command` until it ends or breaks a limit. Returns why it failed, or None.

    The script's processes have a PID namespace of their own, so killing the first kills them all.
    """
    threads = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"), str(self.threads))
    env = (
      programs.bare_environment() | threads | dict.fromkeys(("HOME", "TMPDIR"), f"{_HOME}/working")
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
          (family, memory), polls = _usage(process.pid), polls + 1
          if memory > self.memory_bytes:
            memory = _unshared_bytes(family)
          ended, printed = process.returncode is not None, os.fstat(output.fileno()).st_size
          walks, late = ended or polls % _POLLS_PER_WALK == 0, time.monotonic() > deadline
          faults = {
            f"it printed over {self.output_bytes:,} bytes": printed > self.output_bytes,
            f"it started over {self.processes} processes": len(family) - _SANDBOX_PROCESSES
            > self.processes,
            f"it used over {self.memory_bytes:,} bytes of memory": memory > self.memory_bytes,
            f"it wrote over {self.disk_bytes:,} bytes of files": walks
            and self._is_full(folder, family),
            f"it ended with status {process.returncode}": process.returncode,
            f"it ran for over {self.seconds:g} seconds": late and not ended,
          }
          fault = next((text for text, found in faults.items() if found), None)
          if fault or ended:
            return fault
      finally:
        process.kill()

  def _is_full(self, folder: Path, family: Sequence[int]) -> bool:
    """Returns whether a script is over the disk limit. A minimum size per file caps their count."""
    total = _deleted_bytes(family)
    for parent, folders, files in os.walk(folder):
      for name in folders + files:
        with contextlib.suppress(OSError):
          total += max(os.lstat(os.path.join(parent, name)).st_size, self.disk_bytes // _MAX_FILES)
        if total > self.disk_bytes:
          return True
    return total > self.disk_bytes


def _usage(root: int) -> tuple[list[int], int]:
  """Returns the processes in the tree under `root`, and their resident bytes."""
  children, pages = collections.defaultdict[int, list[int]](list), {}
  for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
    with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as file:
      fields = file.read().rpartition(b")")[2].split()
      pages[pid] = int(fields[21])
      children[int(fields[1])].append(pid)
  family = [root]
  for pid in family:
    family += children.pop(pid, [])
  return family, sum(pages.get(pid, 0) for pid in family) * os.sysconf("SC_PAGE_SIZE")


def _unshared_bytes(family: Sequence[int]) -> int:
  """Returns the processes' memory, with a page that forked workers share counted once in all.

  This is slow to read, so it is asked only when their resident sizes add up to too much.
  """
  total = 0
  for pid in family:
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
      try:
        found = re.findall(r"(?m)^Pss: +(\d+) kB", Path(f"/proc/{pid}/smaps_rollup").read_text())
        total += 1024 * sum(map(int, found))
      except PermissionError:  # A process that hides its pages is charged for all of them.
        total += int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
  return total


def _deleted_bytes(family: Sequence[int]) -> int:
  """Returns the size of the files that the processes have deleted, but still hold open."""
  sizes = {}
  for path in (x for pid in family for x in glob.glob(f"/proc/{pid}/fd/*")):
    with contextlib.suppress(OSError):
      found = os.stat(path)
      if stat.S_ISREG(found.st_mode) and not found.st_nlink:
        sizes[found.st_dev, found.st_ino] = found.st_size
  return sum(sizes.values())


def _read_regular_file(path: Path) -> bytes | None:
  """Returns the contents of `path`, or None unless it is a regular file.

  Symbolic links are refused: we would follow one with our own rights, to a file that the script
  may not read.
  """
  with contextlib.suppress(OSError):
    parent = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
      opened = os.open(path.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
    finally:
      os.close(parent)
    with open(opened, "rb") as file:
      return file.read() if stat.S_ISREG(os.fstat(opened).st_mode) else None
  return None
