"""Times whole steps in rl4reason, TRL and Tunix, which take turns on the same cores."""

import contextlib
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any

from absl import app, flags

from benchmarks import workloads
from benchmarks.record import ROOT, record

_WORKLOAD = flags.DEFINE_enum("workload", "w", ["w", "g"], "See docs/benchmarks.md.")
_GSM8K = flags.DEFINE_string("gsm8k", None, "GSM8K's train.jsonl, for workload g.")
_PEERS = flags.DEFINE_string("peers", ".venv/peers", "Holds the environments trl and tunix.")
_AGAINST = flags.DEFINE_string("against", None, "A commit of ours to compare with, not the peers.")
_ROUNDS = flags.DEFINE_integer("rounds", 3, "Timed steps each, after one to warm up.", 1)

# The same for all. Without these, page faults cost any of them up to a quarter of a step.
_ENVIRONMENT = {
  "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0"
  ":glibc.malloc.trim_threshold=68719476736:glibc.malloc.arena_max=1",
  "HF_HUB_DISABLE_TELEMETRY": "1",
  "JAX_PLATFORMS": "cpu",
}
_PEER_NAMES = ("trl", "tunix")

Report = dict[str, Any]


def _steps(who: str, folder: Path, *options: str, root: Path = ROOT) -> Generator[Report]:
  """Launches a trainer, and takes one step for each report asked for."""
  is_peer = who in _PEER_NAMES
  python = os.path.abspath(f"{_PEERS.value}/{who}/bin/python") if is_peer else sys.executable
  module, workdir = f"benchmarks.step_{who if is_peer else 'ours'}", folder / who
  command, pipe = [python, "-m", module, folder / "workload.json", workdir], subprocess.PIPE
  # An empty compilation cache, which only a restart finds filled.
  cache = folder / f"compiled-{who.removesuffix('_restarted')}"
  env = os.environ | _ENVIRONMENT | {"JAX_COMPILATION_CACHE_DIR": str(cache)}
  launched = time.time()
  with subprocess.Popen(
    [*map(str, command), *options], stdin=pipe, stdout=pipe, text=True, cwd=root, env=env
  ) as process:
    assert process.stdin and process.stdout
    for number, line in enumerate(process.stdout):
      report = json.loads(line)
      print(who, report, file=sys.stderr, flush=True)
      if "failed" in report:
        # A peer that needs more memory than there is has no time, and the others go on.
        if is_peer and "memory" in report["failed"].lower():
          yield from itertools.repeat(report)
        break
      if number:  # The first report only says that loading is over.
        yield report | {"since_launch": report["at"] - launched}
      print(file=process.stdin, flush=True)
  raise RuntimeError(f"{who} ended with status {process.returncode}.")


def _figures(reports: list[Report]) -> Report:
  """One trainer's, from its first step and its timed ones."""
  if "failed" in reports[-1]:
    return reports[-1]
  first, *timed = reports
  names = sorted(set().union(*timed) - {"at", "since_launch", "version", "peak_gib"})
  return {
    "version": first["version"],
    "launch_to_first_step_seconds": round(first["since_launch"], 1),
    "peak_gib": round(timed[-1]["peak_gib"], 2),
    **{name: [float(f"{report.get(name, 0):.4g}") for report in timed] for name in names},
  }


def _speedups(reports: dict[str, list[Report]], who: str, seconds: str) -> Report:
  """Round by round, against whichever peer was faster in that round."""
  peers = [reports[peer] for peer in _PEER_NAMES if "failed" not in reports[peer][-1]]
  ratios = [
    min(peer[n][seconds] for peer in peers) / reports[who][n][seconds]
    for n in range(1, len(reports[who]))
  ]
  return {"median": round(statistics.median(ratios), 2), "rounds": [round(x, 2) for x in ratios]}


def _take_turns(trainers: dict[str, Generator[Report]]) -> dict[str, list[Report]]:
  reports: dict[str, list[Report]] = {who: [] for who in trainers}
  with contextlib.ExitStack() as running:
    for steps in trainers.values():
      running.callback(steps.close)
    for _round in range(1 + _ROUNDS.value):
      for who, steps in trainers.items():
        reports[who].append(next(steps))
  return reports


def _against_commit(commit: str, folder: Path) -> None:
  """Records the working tree's time and memory as ratios to those of an earlier commit."""
  earlier = folder / "earlier_tree"
  subprocess.run(["git", "clone", "--quiet", ROOT, earlier], check=True)
  subprocess.run(["git", "checkout", "--quiet", commit], cwd=earlier, check=True)
  shutil.copy(ROOT / "benchmarks/step_ours.py", earlier / "benchmarks")  # One harness for both.
  reports = _take_turns(
    {"now": _steps("now", folder), "then": _steps("then", folder, root=earlier)}
  )
  now, then = reports["now"][1:], reports["then"][1:]
  times = [round(a["seconds"] / b["seconds"], 3) for a, b in zip(now, then, strict=True)]
  ratios = {
    "against": commit,
    "time_ratio": {"median": round(statistics.median(times), 3), "rounds": times},
    "memory_ratio": round(now[-1]["peak_gib"] / then[-1]["peak_gib"], 3),
  }
  figures = {who: _figures(own) for who, own in reports.items()}
  record(f"against_{_WORKLOAD.value}", f"make bench-against COMMIT={commit}", ratios | figures)


def main(_: list[str]) -> None:
  name, gsm8k = _WORKLOAD.value, _GSM8K.value and os.path.abspath(_GSM8K.value)
  if name == "g" and not (gsm8k and os.path.isfile(gsm8k)):
    raise app.UsageError(f"Workload g needs --gsm8k=FILE, and there is no file {gsm8k}.")
  workload = workloads.for_peers(name, gsm8k, _ROUNDS.value + 2)
  with tempfile.TemporaryDirectory() as temporary:
    folder = Path(temporary)
    (folder / "workload.json").write_text(json.dumps(workload))
    if _AGAINST.value:
      _against_commit(_AGAINST.value, folder)
      return
    trainers = {who: _steps(who, folder) for who in ("rl4reason", *_PEER_NAMES)}
    if name == "g":
      trainers["rl4reason_real_reward"] = _steps("rl4reason_real_reward", folder, "--real_reward")
    reports = _take_turns(trainers)
    figures = {who: _figures(own) for who, own in reports.items()}
    if name == "w":
      tokens = (
        workload["prompts_per_step"] * workload["samples_per_prompt"] * workload["new_tokens"]
      )
      counts = {r["generated_tokens"] for own in reports.values() for r in own if "failed" not in r}
      if counts | {report["trained_tokens"] for report in reports["rl4reason"]} != {tokens}:
        raise RuntimeError(f"A step did not work on all {tokens} tokens: {reports}")
      with contextlib.closing(_steps("rl4reason_restarted", folder)) as steps:
        again = next(steps)
      kept = ("since_launch", "cache_hits", "cache_misses")
      figures["rl4reason"]["restart"] = {key: round(again.get(key, 0), 1) for key in kept}

  summary = {
    "workload": {key: x for key, x in workload.items() if key not in ("prompts", "gsm8k")},
    "seed": 0,
    "step_speedup": {who: _speedups(reports, who, "seconds") for who in reports if "rl4" in who},
    "sampling_speedup": _speedups(reports, "rl4reason", "seconds_sample"),
  }
  command = "make bench" if name == "w" else "make bench-g"
  record(f"workload_{name}", command, summary | figures)


if __name__ == "__main__":
  app.run(main)
