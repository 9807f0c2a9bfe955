"""Times SmolVLM's training step on repeated images, in turns with an earlier commit."""

import tempfile
from pathlib import Path
from typing import Any

from absl import app

from benchmarks.record import record
from benchmarks.speed.trainers import earlier_tree, figures_of, speedup, steps, take_turns

_AGAINST, _ROUNDS = "7f8cc2d", 3
_IMAGES = (4, 2)  # The config's own batch, and a smaller one, in which fixed costs weigh more.


def _compare(images: int) -> dict[str, Any]:
  """Returns both commits' figures for steps on this many images."""
  workload = {"images": images, "dtype": "float32", "release_memory": False}
  with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    trainers = {
      "now": steps("vision", workload, folder / "now"),
      "then": steps("vision", workload, folder / "then", earlier_tree(_AGAINST, folder / "tree")),
    }
    reports = take_turns(trainers, _ROUNDS)
  summary = {
    "workload": workload,
    "speedup": speedup(reports["now"], [reports["then"]]),
    "first_grad_norm": {who: own[0]["grad_norm"] for who, own in reports.items()},
  }
  return summary | {who: figures_of(own) for who, own in reports.items()}


def main(_: list[str]) -> None:
  figures = {"against": _AGAINST, "batches": list(map(_compare, _IMAGES))}
  record("vision_step", "make bench-vision-step", figures)


if __name__ == "__main__":
  app.run(main)
