"""Times a whole step of workload W in rl4reason and in TRL, taking turns on the same cores."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Generator
from pathlib import Path
from typing import Any

from absl import app, flags

import rl4reason
from benchmarks.record import ROOT, record

_TRL_PYTHON = flags.DEFINE_string("trl_python", None, "A Python with TRL installed.", required=True)
_ROUNDS = flags.DEFINE_integer("rounds", 3, "Timed steps each, after one to warm up.", 1)

# The same for both. Without these, page faults cost either of them up to a quarter of a step.
_ENVIRONMENT = {
  "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0"
  ":glibc.malloc.trim_threshold=68719476736:glibc.malloc.arena_max=1",
  "HF_HUB_DISABLE_TELEMETRY": "1",
  "JAX_PLATFORMS": "cpu",
}


def _steps(python: str, module: str, workdir: Path) -> Generator[dict[str, Any]]:
  """Starts a trainer, and then takes one step for each report asked for."""
  command, pipe = [python, "-m", f"benchmarks.{module}", str(workdir)], subprocess.PIPE
  env = os.environ | _ENVIRONMENT
  with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=ROOT, env=env) as process:
    assert process.stdin and process.stdout
    for line in process.stdout:
      yield json.loads(line)
      print(file=process.stdin, flush=True)
  raise RuntimeError(f"{module} ended with status {process.returncode}.")


def main(_: list[str]) -> None:
  config: Any = rl4reason.load_config("grpo_workload_w")
  workload = {
    "model": config.model.path,
    "prompts_per_step": config.prompts_per_step,
    "samples_per_prompt": config.samples_per_prompt,
    "new_tokens": config.sampling.max_new_tokens,
  }
  with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as running:
    folder, prompts = Path(name), [example.question for example in config.data.train()]
    (folder / "workload.json").write_text(json.dumps(workload | {"prompts": prompts}))
    trainers = {
      "rl4reason": _steps(sys.executable, "step_ours", folder / "ours"),
      "trl": _steps(os.path.abspath(_TRL_PYTHON.value), "step_trl", folder / "trl"),
    }
    for steps in trainers.values():
      running.callback(steps.close)
    # The first report covers loading, and the second a step that compiles.
    rounds = [
      {who: next(steps) for who, steps in trainers.items()} for _ in range(_ROUNDS.value + 2)
    ]

  timed = rounds[2:]
  tokens = config.prompts_per_step * config.samples_per_prompt * config.sampling.max_new_tokens
  if any(report["trained_tokens"] != tokens for turn in timed for report in turn.values()):
    raise RuntimeError(f"A step did not train on all {tokens} tokens: {timed}")
  ratios = [turn["trl"]["seconds"] / turn["rl4reason"]["seconds"] for turn in timed]
  figures = {
    who: {
      "version": last["version"],
      "seconds": [round(turn[who]["seconds"], 1) for turn in timed],
      "first_step_seconds": round(rounds[1][who]["seconds"], 1),
      "peak_gib": round(last["peak_gib"], 1),
    }
    for who, last in timed[-1].items()
  }
  figures["rl4reason"]["seconds_update"] = [
    round(t["rl4reason"]["seconds_update"], 1) for t in timed
  ]
  summary = {
    "workload": workload | {"prompt_tokens": timed[0]["rl4reason"]["prompt_tokens"]},
    "seed": config.seed,
    "speedups": [round(ratio, 2) for ratio in ratios],
    "median_speedup": round(statistics.median(ratios), 2),
  }
  record("workload_w", "make bench", summary | figures)


if __name__ == "__main__":
  app.run(main)
