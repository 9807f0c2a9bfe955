"""Runs the tests of isolated/ in a network namespace that has nothing but loopback.

Cloud clients can then reach no real service, and servers that choose their own address are safe.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

_SANDBOX = "bwrap --dev-bind / / --unshare-net --unshare-uts --hostname localhost --die-with-parent"
FOLDER = Path(__file__).parent / "isolated"


@pytest.mark.parametrize("speed", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_in_an_empty_network(speed):
  if not shutil.which("bwrap") or subprocess.run([*_SANDBOX.split(), "true"]).returncode:
    pytest.skip("An empty network needs a working bubblewrap.")
  command = [*_SANDBOX.split(), sys.executable, "-m", "pytest", "-x", "-p", "no:cacheprovider"]
  command += ["-m", speed, FOLDER]
  env = {name: x for name, x in os.environ.items() if not name.startswith("PYTEST_")}
  env |= {"RL4REASON_TEST_ISOLATED": "1"}
  result = subprocess.run(command, env=env, capture_output=True, text=True)
  assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
