"""The share of a step of workload W that goes into logs: rollouts, metrics and both dashboards."""

import os
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import rl4reason
from benchmarks.record import record
from benchmarks.speed import workloads
from rl4reason.collecting.step_metrics import StepSamples
from rl4reason.runtime.process import configure_process
from rl4reason.training.logs import RunLogger
from rl4reason.workdirs.jsonl import read_rows

_STEPS = 3


def main() -> None:
  configure_process()
  config, spent = workloads.config_of("w", None), list[float]()
  config.steps, config.logging.samples_every, config.logging.wandb = _STEPS, 1, "benchmark"
  os.environ["WANDB_MODE"] = "offline"

  def timed(function: Any) -> Any:
    def call(*args: Any) -> Any:
      started = time.perf_counter()
      result = function(*args)
      spent.append(time.perf_counter() - started)
      return result

    return call

  with (
    tempfile.TemporaryDirectory() as workdir,
    mock.patch.object(StepSamples, "of_groups", timed(StepSamples.of_groups)),
    mock.patch.object(RunLogger, "step", timed(RunLogger.step)),
  ):
    rl4reason.train(config, workdir)
    steps = [row["seconds"] for row in read_rows(Path(workdir, "metrics.jsonl"))]
    sizes = [path.stat().st_size for path in Path(workdir, "rollouts").iterdir()]
  logging = [sum(spent[2 * step : 2 * step + 2]) for step in range(_STEPS)]
  figures = {
    "seconds_step": [round(x, 1) for x in steps],
    "seconds_logging": [round(x, 4) for x in logging],
    "largest_share": round(max(a / b for a, b in zip(logging, steps, strict=True)), 5),
    "bytes_per_step": sum(sizes) // _STEPS,
  }
  record("logging_cost", "make bench-logging", {"seed": 0} | figures)


if __name__ == "__main__":
  main()
