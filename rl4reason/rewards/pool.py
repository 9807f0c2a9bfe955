"""Runs graders in killable worker processes, under limits on time and memory."""

import atexit
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from rl4reason.runtime.errors import UserError

SECONDS = 1.5
BYTES = 10**9
WORKERS = min(16, os.cpu_count() or 1)

# "error" is a call that raised or crashed. "lost" is a worker that something else has killed.
Status = Literal["ok", "timeout", "error", "lost"]


class WorkerLost(Exception):
  """A worker was killed from outside, which says nothing about the answer that it was grading."""


def failure_status(status: Status) -> str:
  """Returns the `Grade.status` of a call that gave no result.

  An answer that makes a grader crash or run on must earn 0, or a policy would learn to write it.
  """
  return {"error": "crashed", "lost": "error"}.get(status, status)


class GraderPool:
  """Calls the functions of one module, from any thread. Workers start when first needed.

  The module has a `warm_up(isolated)`, which is told whether it runs in a sandbox. Arguments
  and results are JSON data.
  """

  def __init__(self, module: str, *, seconds: float = SECONDS, sandbox: Sequence[str] = ()) -> None:
    """Makes a pool whose workers start on demand and call functions of `module`.

    Args:
      module: the name of the module to import in each worker.
      seconds: the time limit of one call.
      sandbox: a command that is put before each worker's command line.
    """
    self._command = [*sandbox, sys.executable, "-P", "-m", "rl4reason.rewards.worker"]
    self._command += [module, str(seconds), str(BYTES), str(bool(sandbox))]
    self._idle: list[subprocess.Popen[str]] = []
    self._turns = threading.Semaphore(WORKERS)
    atexit.register(self.close)

  def call(self, function: str, *args: Any) -> tuple[Status, Any]:
    """Calls a function in a worker, and returns a status with the result or the error."""
    with self._turns:
      worker = self._take()
      assert worker.stdin and worker.stdout
      reply = ""
      try:
        with contextlib.suppress(BrokenPipeError):
          print(json.dumps([function, args]), file=worker.stdin, flush=True)
          reply = worker.stdout.readline()
      finally:
        # After an interruption, a late reply would be taken for the next request's.
        self._idle.append(worker) if reply else _kill(worker)
    return tuple(json.loads(reply)) if reply else ("lost", "the worker died")

  def close(self) -> None:
    while self._idle:
      _kill(self._idle.pop())

  def _take(self) -> "subprocess.Popen[str]":
    with contextlib.suppress(IndexError):
      while (worker := self._idle.pop()).poll() is not None:
        _kill(worker)
      return worker
    # No keys from our environment, one thread, and no accelerator.
    env = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
    env |= {"OPENBLAS_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu", "PYTHONHASHSEED": "0"}
    env["PYTHONPATH"] = os.pathsep.join(_import_paths())
    pipe = subprocess.PIPE
    worker = subprocess.Popen(
      self._command,
      stdin=pipe,
      stdout=pipe,
      stderr=subprocess.DEVNULL,
      text=True,
      env=env,
      start_new_session=True,
    )
    assert worker.stdout
    status, cause = json.loads(worker.stdout.readline() or '["error", "it ended at once"]')
    if status != "ok":
      _kill(worker)
      raise UserError(f"The grader could not start ({cause}). Reinstall rl4reason.")
    return worker


def _import_paths() -> list[str]:
  """Returns the paths on which a worker finds the same packages as this process."""
  return [*filter(os.path.isabs, sys.path), str(Path(__file__).parents[2])]


def _kill(worker: "subprocess.Popen[str]") -> None:
  with contextlib.suppress(OSError), worker:
    if worker.poll() is None:
      os.killpg(worker.pid, signal.SIGKILL)
