"""Metrics that earlier code gave, so that a rewrite is compared with more than itself.

After a change that is meant to alter them, run the tests with RL4REASON_WRITE_GOLDEN=1.
"""

import json
import os
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent / "golden_metrics"
DEPENDS_ON_SCHEDULING = ("idle_slots", "decode_steps", "occupancy")


def check(name, rows):
  """Requires each stored metric of each step, within float32 rounding. New metrics may appear."""
  path = FOLDER / f"{name}.jsonl"
  if os.environ.get("RL4REASON_WRITE_GOLDEN"):
    kept = ({k: x for k, x in row.items() if k not in DEPENDS_ON_SCHEDULING} for row in rows)
    path.write_text("".join(json.dumps(row) + "\n" for row in kept))
  expected = list(map(json.loads, path.read_text().splitlines()))
  assert len(rows) == len(expected) > 0
  for row, wanted in zip(rows, expected, strict=True):
    assert row.get("stage") == wanted.pop("stage", None)
    assert {key: row.get(key) for key in wanted} == pytest.approx(wanted, rel=2e-3, abs=2e-5)
