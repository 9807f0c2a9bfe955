"""Lets a trainer take one step at a time, so that two can alternate on the same cores.

It needs only the standard library, since it also runs in a peer's environment.
"""

import json
import os
import resource
import sys
import time
from typing import Any


class Turns:
  """Call `pause` at the start of every step."""

  def __init__(self, **about: Any) -> None:
    self._about = about
    self._started = time.perf_counter()
    # The reports keep stdout to themselves.
    self._reports = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

  def pause(self, **counts: Any) -> None:
    """Reports the time since the last pause ended, and waits for a line on stdin."""
    seconds = time.perf_counter() - self._started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    report = {"seconds": seconds, "peak_gib": peak, **counts, **self._about}
    print(json.dumps(report), file=self._reports, flush=True)
    if not sys.stdin.readline():
      os._exit(0)
    self._started = time.perf_counter()
