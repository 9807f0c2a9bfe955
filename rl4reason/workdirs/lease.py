"""A lock for a workdir in a bucket, which has no file locks: an object that its holder rewrites.

Holders are numbered, and only one claimant can create the object with the next number. A lease has
expired once a claimant has seen it unchanged for `LIFE_SECONDS`, so no two clocks are compared.
"""

import contextlib
import threading
import time
import uuid
from pathlib import Path

from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import create_exclusively

LIFE_SECONDS = 60.0
_RENEWALS = 6  # How many times the holder renews the lease in `LIFE_SECONDS`.
_RELEASED = b"released"


class Taken(Exception):
  """Another live process holds the lease."""


class Lease:
  """A lease that this process holds, and that a background thread renews until it is released."""

  def __init__(self, folder: Path) -> None:
    """Takes the lease or raises `Taken`. If its holder was killed, this waits for it to expire."""
    self._folder = folder
    last = max(self._numbers(), default=0)
    if last:
      self._wait_until_free(folder / str(last))
    self._number, self._renewed = last + 1, time.time()
    if not create_exclusively(folder / str(self._number), uuid.uuid4().hex.encode()):
      raise Taken
    self._lost, self._done, self._lock = False, threading.Event(), threading.Lock()
    self._thread = threading.Thread(target=self._keep, daemon=True)
    self._thread.start()

  def check(self) -> None:
    """Raises a `UserError` if another run has taken the lease. Call this before writing.

    A process can lose its lease while it is suspended or cut off from the bucket.
    """
    if time.time() - self._renewed > LIFE_SECONDS / 2:
      self._renew()
    if self._lost:
      raise UserError(f"Another run has taken over {self._folder.parent}, so this one stops.")

  def release(self) -> None:
    """Stops renewing the lease, and marks it so that the next claimant need not wait."""
    self._done.set()
    self._thread.join()
    (self._folder / str(self._number)).write_bytes(_RELEASED)

  def _numbers(self) -> list[int]:
    return [int(path.name) for path in self._folder.glob("*") if path.name.isdecimal()]

  def _wait_until_free(self, path: Path) -> None:
    """Waits until the lease at `path` is released or expires. Raises `Taken` if it is renewed."""
    seen, deadline = path.read_bytes(), time.monotonic() + LIFE_SECONDS
    while (now := path.read_bytes()) != _RELEASED:
      if now != seen:
        raise Taken
      if time.monotonic() > deadline:
        return
      time.sleep(LIFE_SECONDS / 30)

  def _keep(self) -> None:
    while not self._done.wait(LIFE_SECONDS / _RENEWALS) and not self._lost:
      with contextlib.suppress(Exception):  # If an outage lasts, `check` reports it.
        self._renew()

  def _renew(self) -> None:
    with self._lock:
      started = time.time()
      (self._folder / str(self._number)).write_bytes(uuid.uuid4().hex.encode())
      self._lost = max(self._numbers()) > self._number
      self._renewed = started
