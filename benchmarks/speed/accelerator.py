"""Checks this machine's GPUs or TPU and times them, offline and within 8 minutes.

Each part runs in a process of its own, so one failure or hang does not hide the rest. On a CPU the
parts run in a shrunken form, whose times mean nothing, and nothing is recorded.
"""

import concurrent.futures
import json
import os
import subprocess
import sys
import time
from typing import Any

from absl import app, flags

from benchmarks.record import ROOT, record
from rl4reason.runtime.process import configure_process

_CHECKS = (
  "kernels",
  "sampler_against_trainer",
  "grpo_tiny",
  "es_tiny",
  "matwm_tiny",
  "vision",
  "resume",
)
# The timed parts run alone, in this order. Each leaves this many seconds for the later ones.
_SPEEDS = {"speed": 130, "long_update": 60, "plain_loop": 0}

_RECORD = flags.DEFINE_bool("record", True, "Also write the figures to benchmarks/results.")
_PARTS = flags.DEFINE_list("parts", [*_CHECKS, *_SPEEDS], "The parts to run.")
_SECONDS = flags.DEFINE_integer("seconds", 470, "The time limit for all the parts together.", 1)

_SHARE_FOR_CHECKS = 0.3  # Of the time limit, on an accelerator.


def run_part(name: str, deadline: float, variables: dict[str, str]) -> dict[str, Any]:
  """Returns a part's figures with `ok` and its `wall_seconds`, or its `error`."""
  started, command = (
    time.monotonic(),
    [sys.executable, "-m", "benchmarks.speed.accelerator_parts", name],
  )
  try:
    done = subprocess.run(
      command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True,
      timeout=max(1, deadline - started),
    )  # fmt: skip
    failed = {"ok": False, "error": done.stderr[-3000:]}
    result = failed if done.returncode else json.loads(done.stdout.splitlines()[-1])
  except subprocess.TimeoutExpired as late:
    log = (late.stderr or b"")[-1000:].decode(errors="replace")
    so_far = json.loads((late.stdout or b"{}").splitlines()[-1])
    result = so_far | {"ok": False, "error": f"It ran out of time. Its log ends: {log}"}
  result["wall_seconds"] = round(time.monotonic() - started, 1)
  print(name, json.dumps(result), file=sys.stderr, flush=True)
  return result


def main(_: list[str]) -> None:
  os.environ["HF_HUB_OFFLINE"] = "1"
  configure_process()
  started, parts = time.monotonic(), {}
  end = started + _SECONDS.value
  devices = parts["devices"] = run_part("devices", end, {})
  platform = devices.get("platform", "unknown")

  def save() -> None:
    if _RECORD.value and platform in ("gpu", "tpu"):
      record(f"accelerator_{platform}", "make bench-accelerator", {"parts": parts}, show=False)

  # The checks mostly compile, so they share a GPU. A TPU serves one process at a time.
  checks, cores = [x for x in _PARTS.value if x not in _SPEEDS], os.cpu_count() or 1
  sharing = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
  deadline = end if platform == "cpu" else started + _SHARE_FOR_CHECKS * _SECONDS.value
  with concurrent.futures.ThreadPoolExecutor(1 if platform == "tpu" else min(cores, 7)) as pool:
    results = pool.map(lambda name: run_part(name, deadline, sharing), checks)
    for name, result in zip(checks, results, strict=True):
      parts[name] = result
      save()
  for name, left in _SPEEDS.items():
    if name in _PARTS.value and (name, platform) != ("plain_loop", "tpu"):
      parts[name] = run_part(name, end - left, {"RL4REASON_BENCHMARK_PLATFORM": platform})
      save()
  if all("seconds" in parts.get(name, ()) for name in ("speed", "plain_loop")):
    parts["speed"]["speedup"] = parts["plain_loop"]["seconds"] / parts["speed"]["seconds"]
    save()
  print(json.dumps(parts, indent=2))
  if failed := [name for name, result in parts.items() if not result["ok"]]:
    sys.exit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
  app.run(main)
