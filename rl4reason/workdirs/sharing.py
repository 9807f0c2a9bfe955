"""Checks that the hosts of a job share one workdir."""

import secrets
import time

import jax

from rl4reason.runtime import hosts
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import in_bucket, remove
from rl4reason.workdirs.workdir import Workdir

_WAIT_SECONDS = 10  # For a network file system to show a new file to every host.


def share_workdir(workdir: Workdir) -> None:
  """Refuses a workdir that some host cannot see. Every host calls this once it is locked."""
  if hosts.count() == 1:
    return
  if not in_bucket(workdir.path):
    _check_visible(workdir)
  # XLA's own caches would be put in the bucket too, and need a local folder.
  if "://" in (jax.config.values["jax_compilation_cache_dir"] or ""):
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


def _check_visible(workdir: Workdir) -> None:
  marker = workdir.path / hosts.on_primary(lambda: f".hosts-{secrets.token_hex(8)}")
  hosts.on_primary(marker.touch)
  deadline = time.monotonic() + _WAIT_SECONDS
  while not marker.exists() and time.monotonic() < deadline:
    time.sleep(0.2)
  is_seen = hosts.gather(marker.exists())
  hosts.on_primary(lambda: remove(marker))
  if not all(is_seen):
    raise UserError(
      f"{is_seen.count(False)} of the {len(is_seen)} hosts have a {workdir.path} of their own. "
      "The hosts must share the workdir: use a network folder, or gs://BUCKET/FOLDER."
    )
