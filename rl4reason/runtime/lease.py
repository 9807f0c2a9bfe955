"""A lock for a bucket, which has none: an object that its holder keeps rewriting.

Holders are numbered, and creating the next number's object succeeds for only one claimant. A lease
is dead once it has been seen not to change for `LIFE_SECONDS`, so no two clocks are compared.
"""

import contextlib
import threading
import time
import uuid
from pathlib import Path

from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import create_exclusively

LIFE_SECONDS = 60.0
_RENEWALS = 6  # In one life.
_RELEASED = b"released"


class Taken(Exception):
  """Another live process holds the lease."""


class Lease:
  def __init__(self, folder: Path) -> None:
    """Takes the lease. After a holder was killed, that means waiting for its life to run out."""
    self._folder = folder
    last = max(self._numbers(), default=0)
    if last:
      self._outwait(folder / str(last))
    self._number, self._renewed = last + 1, time.time()
    if not create_exclusively(folder / str(self._number), uuid.uuid4().hex.encode()):
      raise Taken
    self._lost, self._done, self._lock = False, threading.Event(), threading.Lock()
    self._thread = threading.Thread(target=self._keep, daemon=True)
    self._thread.start()

  def check(self) -> None:
    """Call before writing. A process that was suspended or cut off may have lost the lease."""
    if time.time() - self._renewed > LIFE_SECONDS / 2:
      self._renew()
    if self._lost:
      raise UserError(f"Another run has taken over {self._folder.parent}, so this one stops.")

  def release(self) -> None:
    self._done.set()
    self._thread.join()
    (self._folder / str(self._number)).write_bytes(_RELEASED)

  def _numbers(self) -> list[int]:
    return [int(path.name) for path in self._folder.glob("*") if path.name.isdecimal()]

  def _outwait(self, path: Path) -> None:
    seen, deadline = path.read_bytes(), time.monotonic() + LIFE_SECONDS
    while (now := path.read_bytes()) != _RELEASED:
      if now != seen:
        raise Taken
      if time.monotonic() > deadline:
        return
      time.sleep(LIFE_SECONDS / 30)

  def _keep(self) -> None:
    while not self._done.wait(LIFE_SECONDS / _RENEWALS) and not self._lost:
      with contextlib.suppress(Exception):  # An outage is for `check` to report, if it lasts.
        self._renew()

  def _renew(self) -> None:
    with self._lock:
      started = time.time()
      (self._folder / str(self._number)).write_bytes(uuid.uuid4().hex.encode())
      self._lost = max(self._numbers()) > self._number
      self._renewed = started
