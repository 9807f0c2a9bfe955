"""Times SmolVLM's training step on repeated images."""

import tempfile
from pathlib import Path
from typing import Any

from absl import app

from benchmarks.record import record
from benchmarks.speed.trainers import figures_of, steps, take_turns

_ROUNDS = 3
_IMAGES = (4, 2)  # The config's own batch, and a smaller one, in which fixed costs weigh more.


def _time(images: int) -> dict[str, Any]:
  """Returns the figures for steps on this many images."""
  workload = {"images": images, "dtype": "float32", "release_memory": False}
  with tempfile.TemporaryDirectory() as name:
    reports = take_turns({"now": steps("vision", workload, Path(name))}, _ROUNDS)
  return {"workload": workload, "now": figures_of(reports["now"])}


def main(_: list[str]) -> None:
  figures = {"batches": list(map(_time, _IMAGES))}
  record("vision_step", "make bench-vision-step", figures)


if __name__ == "__main__":
  app.run(main)
