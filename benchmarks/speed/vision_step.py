"""Times SmolVLM's training step on repeated images, in turns with an earlier commit."""

import tempfile
from pathlib import Path

from absl import app

from benchmarks.record import record
from benchmarks.speed.trainers import earlier_tree, figures_of, speedup, steps, take_turns

_AGAINST, _ROUNDS = "7f8cc2d", 3
_WORKLOAD = {"images": 2, "dtype": "float32", "release_memory": False}


def main(_: list[str]) -> None:
  with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    trainers = {
      "now": steps("vision", _WORKLOAD, folder / "now"),
      "then": steps("vision", _WORKLOAD, folder / "then", earlier_tree(_AGAINST, folder / "tree")),
    }
    reports = take_turns(trainers, _ROUNDS)
  summary = {
    "workload": _WORKLOAD,
    "against": _AGAINST,
    "speedup": speedup(reports["now"], [reports["then"]]),
    "first_grad_norm": {who: own[0]["grad_norm"] for who, own in reports.items()},
  }
  figures = {who: figures_of(own) for who, own in reports.items()}
  record("vision_step", "make bench-vision-step", summary | figures)


if __name__ == "__main__":
  app.run(main)
