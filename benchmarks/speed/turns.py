"""Lets a trainer take one step at a time, so that several can alternate on the same cores.

`Turns` needs only the standard library, since it also runs in the peers' environments.
"""

import collections
import ctypes
import json
import os
import resource
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


class Turns:
  """Call `pause` as every step starts. The command line names a workload file and a folder."""

  def __init__(self, version: str) -> None:
    self.workload: dict[str, Any] = json.loads(Path(sys.argv[1]).read_text())
    self.workdir = Path(sys.argv[2])
    self.counts: dict[str, float] = collections.defaultdict(float)  # Of the step under way.
    self._version = version
    # The reports keep stdout to themselves.
    self._reports = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    self._started = time.time()
    self._limits = iter(self.workload.get("limits", ()))  # Seconds for each step, or None.
    self._timer = threading.Timer(0, print)
    sys.excepthook = self._report_failure

  def timed(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, adding the seconds that it takes to `counts[name]`."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
      started = time.time()
      result = function(*args, **kwargs)
      self.counts[name] += time.time() - started
      return result

    return wrapper

  def leave_out(self, seconds: float) -> None:
    """Takes some seconds, such as an evaluation's, off the time of the step under way."""
    self._started += seconds

  def pause(self) -> None:
    """Reports the time since the last pause ended, and waits for a line on stdin."""
    self._timer.cancel()
    now, peak = time.time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    report = {"seconds": now - self._started, "at": now, "peak_gib": peak, "version": self._version}
    if self.workload["release_memory"]:
      ctypes.CDLL(None).malloc_trim(0)
    print(json.dumps(report | self.counts), file=self._reports, flush=True)
    if not sys.stdin.readline():
      os._exit(0)
    self.counts.clear()
    self._started = time.time()
    if limit := next(self._limits, None):
      self._timer = threading.Timer(limit, self._fail, [f"Stopped after {limit} s."])
      self._timer.start()

  def _report_failure(self, kind: type[BaseException], error: BaseException, trace: Any) -> None:
    sys.__excepthook__(kind, error, trace)
    self._fail(str(error)[:200])

  def _fail(self, reason: str) -> None:
    report = {"failed": reason, "version": self._version}
    print(json.dumps(report | self.counts), file=self._reports, flush=True)
    os._exit(1)


def count_compilations(turns: Turns) -> None:
  """Adds to each step's counts the programs that JAX compiles, their time, and the cache's hits."""
  import jax

  def count(event: str, duration_secs: float, **_: object) -> None:
    if event.startswith("/jax/core/compile/") and "trace" not in event:
      turns.counts["seconds_compile"] += duration_secs
      turns.counts["programs"] += event.endswith("backend_compile_duration")

  def count_hits(event: str, **_: object) -> None:
    if event.endswith(("/cache_hits", "/cache_misses")):
      turns.counts[event.rpartition("/")[2]] += 1

  jax.monitoring.register_event_duration_secs_listener(count)
  jax.monitoring.register_event_listener(count_hits)
