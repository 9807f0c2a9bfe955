"""Uses bubblewrap to isolate code that a model wrote, or that its output can influence."""

import dataclasses
import functools
import glob
import json
import math
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

from rl4reason.runtime.errors import UserError
from rl4reason.runtime.settings import Count, Positive

_SCRATCH_BYTES, _OPEN_FILES = 2**24, 64
_SEALED = "--remount-ro", "/dev", "--remount-ro", "/", "--chdir"
_APPARMOR = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
CONFINED = str(Path(__file__).with_name("confined.py"))
# These keep numerical libraries from starting threads, and make hashing repeatable.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}


@dataclasses.dataclass(frozen=True)
class Run:
  """The result of running a program in the sandbox."""

  # "error" means that the program never began, so it is no fault of the program's.
  status: Literal["ok", "failed", "timeout", "too_much_output", "error"]
  output: str  # What it wrote to stdout and stderr. It is as untrusted as the program.


@dataclasses.dataclass(slots=True)
class Sandbox:
  """Runs a Python program as one process with one thread, and with no network."""

  seconds: Positive = 2.0  # The limit on wall time, including the interpreter's startup.
  memory_bytes: Count = 2**30
  output_bytes: Count = 2**16  # The limit on the output, and on each file that is written.
  # Without bubblewrap, run anyway: under the limits, but with your network and your files.
  allow_unisolated: bool = False

  def check(self) -> None:
    """Raises a `UserError` if programs cannot be isolated and `allow_unisolated` is not set."""
    if not self.allow_unisolated and (obstacle := sandbox_obstacle()):
      raise UserError(
        f"A model's programs run in a sandbox. {obstacle} To let the programs use your "
        "network and files instead, set sandbox.allow_unisolated=true on the reward."
      )

  def run(
    self, source: str, stdin: str = "", *, keeps_stderr: bool = True, fds: Sequence[int] = ()
  ) -> Run:
    """Runs Python code under the limits, and returns its status and output.

    Args:
      source: the program.
      stdin: what it reads from its standard input.
      keeps_stderr: whether the output holds what it wrote to stderr too.
      fds: open file descriptors that it inherits, such as those of a pipe.
    """
    self.check()
    prefix = sandbox_prefix([CONFINED])
    limits = {
      "RLIMIT_AS": self.memory_bytes,
      "RLIMIT_FSIZE": self.output_bytes + 1,
      "RLIMIT_CPU": math.ceil(self.seconds) + 1,  # Ends it even if we are killed first.
      "RLIMIT_NOFILE": _OPEN_FILES,
      "RLIMIT_CORE": 0,
    }
    command = [*prefix, "--die-with-parent"] if prefix else []
    command += [sys.executable, "-P", "-s", "-B", CONFINED, json.dumps(limits)]
    code = source.encode(errors="replace")
    # These are files, so the kernel enforces the output's limit, and nothing blocks on a full pipe.
    with (
      tempfile.TemporaryDirectory() as folder,
      tempfile.TemporaryFile() as given,
      tempfile.TemporaryFile() as output,
      tempfile.TemporaryFile() as began,
    ):
      given.write(began.fileno().to_bytes(8) + len(code).to_bytes(8))
      given.write(code + stdin.encode(errors="replace"))
      given.seek(0)
      streams = {
        "stdin": given,
        "stdout": output,
        "stderr": output if keeps_stderr else subprocess.DEVNULL,
      }
      status = self._wait(command, cwd=folder, pass_fds=[*fds, began.fileno()], **streams)
      has_begun = os.fstat(began.fileno()).st_size > 0
      output.seek(0)
      written = output.read(self.output_bytes + 1)
    text = written[: self.output_bytes].decode(errors="replace")
    if status is not None and not has_begun:
      return Run("error", text)
    if len(written) > self.output_bytes:
      return Run("too_much_output", text)
    return Run("timeout" if status is None else "failed" if status else "ok", text)

  def _wait(self, command: list[str], **options: Any) -> int | None:
    """Runs `command` with `Popen`'s options. Returns its exit status, or None if it timed out."""
    with subprocess.Popen(
      command, env=bare_environment(), start_new_session=True, **options
    ) as process:
      try:
        # `Popen.wait` polls when it has a time-out, which can double a short program's time.
        waiter = threading.Thread(target=process.wait, daemon=True)
        waiter.start()
        waiter.join(self.seconds)
        return process.returncode
      finally:
        process.kill()


def bare_environment() -> dict[str, str]:
  """Returns the environment for sandboxed code. It omits our variables, which may hold API keys."""
  return {x: os.environ[x] for x in ("PATH", "LD_LIBRARY_PATH") if x in os.environ} | _ENVIRONMENT


def sandbox_prefix(
  readable: Iterable[str], mounts: Sequence[str] = (), home: str = "/"
) -> list[str] | None:
  """Returns the bubblewrap arguments to put before a command, or None if bubblewrap is unusable.

  The command gets no network and sees no other process. By default it can read only what Python
  needs to run, and write only to a small /tmp of its own.

  Args:
    readable: further paths to mount read-only.
    mounts: further bubblewrap arguments, which may add writable mounts.
    home: the command's working directory.
  """
  prefix = _mounted(readable)
  return None if _obstacle(prefix) else [*prefix, *mounts, *_SEALED, home]


def sandbox_obstacle() -> str | None:
  """Returns why no sandbox can start on this machine, with the fix, or None if one can."""
  return _obstacle(_mounted([CONFINED]))


def scratch_mount(path: str, size: int) -> list[str]:
  """Returns the bubblewrap arguments for a writable folder in memory, of at most `size` bytes.

  Bubblewrap before 0.7, as on Ubuntu 22.04, cannot limit the size. Only the limits on each file and
  on time then bound it, with the kernel's own of half the memory.
  """
  if (program := shutil.which("bwrap")) and "--size" not in _help(program):
    return ["--tmpfs", path]
  return ["--size", str(size), "--tmpfs", path]


def _mounted(readable: Iterable[str]) -> list[str]:
  """Returns bubblewrap's command up to and including the mounts that Python needs."""
  prefix = ["bwrap", "--unshare-all", "--cap-drop", "ALL", "--dev", "/dev"]
  prefix += scratch_mount("/tmp", _SCRATCH_BYTES)
  paths = list(dict.fromkeys([*_python_paths(), *readable]))
  for path in paths:
    prefix += ["--ro-bind-try", path, path]
  python, link = os.path.realpath(sys.executable), sys.executable
  while os.path.islink(link) and any(Path(link).is_relative_to(path) for path in paths):
    link = os.path.normpath(os.path.join(os.path.dirname(link), os.readlink(link)))
  if link != python:  # A symbolic link to the interpreter lies outside the mounts, so recreate it.
    prefix += ["--symlink", python, link]
  return prefix


def _obstacle(prefix: Sequence[str]) -> str | None:
  if not (program := shutil.which("bwrap")):
    return "Install bubblewrap (apt install bubblewrap)."
  if (complaint := _complaint(program, *prefix[1:], *_SEALED, "/")) is None:
    return None
  if _APPARMOR.exists() and _APPARMOR.read_text().strip() == "1":
    fix = "AppArmor restricts user namespaces here. Load a profile that allows `userns` for bwrap."
  else:
    fix = "It needs user namespaces, which a container may forbid."
  return f"bubblewrap failed with {complaint!r:.300}. {fix}"


@functools.cache
def _python_paths() -> list[str]:
  """Returns the interpreter, its packages and the shared libraries that they load.

  A whole installation prefix is never included, since it may hold the user's files: a virtual
  environment may be a project's root, and /usr holds /usr/src/app.
  """
  architecture = sysconfig.get_config_var("MULTIARCH")
  libraries = [f"/lib/{architecture}", f"/usr/lib/{architecture}"]
  if not os.path.isdir(libraries[1]):  # Only Debian's family keeps libraries apart in this way.
    libraries = ["/lib", "/usr/lib"]
  libraries += ["/lib64", "/usr/lib64", *glob.glob("/lib/ld-*"), "/etc/ld.so.cache"]
  own = os.path.join(sys.base_prefix, "lib")  # Conda keeps hundreds of libraries here.
  is_conda = os.path.isdir(os.path.join(sys.base_prefix, "conda-meta"))
  libraries += [own] if is_conda else glob.glob("libpython*", root_dir=own)
  standard = [sysconfig.get_path("stdlib"), sysconfig.get_config_var("DESTSHARED")]
  return [
    *(os.path.join(own, path) for path in libraries),
    *filter(None, standard),
    *site.getsitepackages(),
    os.path.join(sys.prefix, "pyvenv.cfg"),
    os.path.realpath(sys.executable),
    "/usr/share/zoneinfo",
  ]


@functools.cache
def _complaint(*prefix: str) -> str | None:
  """Returns what goes wrong when Python starts under `prefix`, or None if nothing does."""
  ran = subprocess.run([*prefix, sys.executable, "-c", ""], capture_output=True, errors="replace")
  return ran.stderr.strip() if ran.returncode else None


@functools.cache
def _help(program: str) -> str:
  return subprocess.run([program, "--help"], capture_output=True, errors="replace").stdout
