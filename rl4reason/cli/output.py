"""Prints a command's results on standard output."""

import json
import shutil
import sys
import tempfile
from collections.abc import Iterable
from typing import Any

_IN_MEMORY = 2**24


def print_rows(rows: Iterable[dict[str, Any]]) -> None:
  """Prints `rows` as JSON lines once all are computed, so an error prints no partial result."""
  with tempfile.SpooledTemporaryFile(_IN_MEMORY, "w+", encoding="ascii") as spool:
    for row in rows:
      spool.write(json.dumps(row) + "\n")
    spool.seek(0)
    shutil.copyfileobj(spool, sys.stdout)
