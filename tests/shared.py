"""Real data sets, where they lie beside the checkout."""

import json
from pathlib import Path

import pytest

DATA = Path(__file__).parents[2] / "shared/data"
needed = pytest.mark.skipif(not DATA.exists(), reason="the real data is not beside the checkout")


def rows(name):
  with (DATA / name).open(encoding="utf-8") as file:
    return [json.loads(line) for line in file]


def path(name):
  if not (DATA / name).exists():
    pytest.skip(f"shared/data/{name} is absent")
  return DATA / name
