"""Times `make run`'s command from an empty model cache, and keeps its figures and its picture."""

import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from absl import app, flags

from benchmarks.record import RESULTS, record
from rl4reason.evaluation.workdirs import TrainWorkdir
from rl4reason.runtime.metrics import read_rows

_SEED = flags.DEFINE_integer("seed", 0, "The run's seed.")
_DTYPE = flags.DEFINE_enum("dtype", "auto", ["auto", "float32"], "That of the matrix products.")
_WORKDIR = flags.DEFINE_string("workdir", None, "A new folder in which to keep the run.")


def main(_: list[str]) -> None:
  with tempfile.TemporaryDirectory() as folder:
    workdir, seed = TrainWorkdir(_WORKDIR.value or Path(folder) / "run"), _SEED.value
    if workdir.path.exists():
      raise app.UsageError(f"{workdir.path} exists, and a resumed run would seem too quick.")
    command = [sys.executable, "-m", "rl4reason", "train", "--config=grpo_quickstart"]
    command += [f"--workdir={workdir.path}", f"--config.seed={seed}"]
    command += [f"--config.model.dtype={_DTYPE.value}"]
    started = time.perf_counter()
    subprocess.run(command, check=True, env=os.environ | {"HF_HUB_CACHE": f"{folder}/hub"})
    figures = {
      "seed": seed,
      "minutes": round((time.perf_counter() - started) / 60, 1),
      "peak_gib": round(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20, 1),
      "largest_logprob_gap": max(row["logprob_gap"] for row in read_rows(workdir.metrics)),
      **json.loads(workdir.results.read_text()),
    }
    options = f"--seed={seed} --dtype={_DTYPE.value}"
    record(
      f"quickstart_{_DTYPE.value}_seed{seed}", f"python -m benchmarks.quickstart {options}", figures
    )
    if seed == 0 and _DTYPE.value == "auto":
      shutil.copy(workdir.plot, RESULTS / "quickstart.png")


if __name__ == "__main__":
  app.run(main)
