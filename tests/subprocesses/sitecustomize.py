"""Runs first in each Python that a test starts, since conftest.py puts it on PYTHONPATH."""

import gc
import sys

# A user's install has no torch, and other packages take a second to import it when it is there.
sys.modules["torch"] = None
gc.set_threshold(50_000)
