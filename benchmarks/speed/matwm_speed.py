"""Times MATWM's command line, with an empty compile cache."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from absl import app, flags

from benchmarks.record import ROOT, record
from rl4reason.workdirs.jsonl import read_rows

_ROUNDS = flags.DEFINE_integer("rounds", 2, "How often each command runs.")
_SHORT_3M = ["steps=4", "evaluation.final_episodes=1", "logging.pictures=False"]


def _train(root: Path, config: str, changes: list[str]) -> tuple[float, list[float]]:
  """Runs `train` in a source tree, and returns the seconds of the command and of each step."""
  with tempfile.TemporaryDirectory() as folder:
    command = [sys.executable, "-m", "rl4reason", "train", f"--config=configs/{config}.py"]
    command += [f"--workdir={folder}/run", *(f"--config.{x}" for x in changes)]
    env = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/compiled", "PYTHONPATH": str(root)}
    started = time.perf_counter()
    subprocess.run(command, cwd=root, env=env, check=True, capture_output=True)
    seconds = time.perf_counter() - started
    return seconds, [row["seconds"] for row in read_rows(Path(folder) / "run/metrics.jsonl")]


def _tiny_seconds(root: Path) -> float:
  return _train(root, "matwm_tiny", [])[0]


def _3m_step_seconds(root: Path) -> float:
  return statistics.median(_train(root, "matwm_smax_3m", _SHORT_3M)[1][1:])  # The first compiles.


def main(_: list[str]) -> None:
  figures = {
    name: {"seconds_now": [round(measure(ROOT), 2) for _round in range(_ROUNDS.value)]}
    for name, measure in {"tiny_cold": _tiny_seconds, "smax_3m_step": _3m_step_seconds}.items()
  }
  record("matwm_speed", "make bench-matwm-speed", figures)


if __name__ == "__main__":
  app.run(main)
