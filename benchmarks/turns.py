"""Lets a trainer take one step at a time, so that several can alternate on the same cores.

It needs only the standard library, since it also runs in the peers' environments.
"""

import collections
import ctypes
import json
import os
import resource
import sys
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
    sys.excepthook = self._report_failure

  def timed(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, adding the seconds that it takes to `counts[name]`."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
      started = time.time()
      result = function(*args, **kwargs)
      self.counts[name] += time.time() - started
      return result

    return wrapper

  def pause(self) -> None:
    """Reports the time since the last pause ended, and waits for a line on stdin."""
    now, peak = time.time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    report = {"seconds": now - self._started, "at": now, "peak_gib": peak, "version": self._version}
    if self.workload["release_memory"]:
      ctypes.CDLL(None).malloc_trim(0)
    print(json.dumps(report | self.counts), file=self._reports, flush=True)
    if not sys.stdin.readline():
      os._exit(0)
    self.counts.clear()
    self._started = time.time()

  def _report_failure(self, kind: type[BaseException], error: BaseException, trace: Any) -> None:
    sys.__excepthook__(kind, error, trace)
    report = {"failed": str(error)[:200], "version": self._version}
    print(json.dumps(report | self.counts), file=self._reports, flush=True)
    os._exit(1)
