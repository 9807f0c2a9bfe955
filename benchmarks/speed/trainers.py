"""Launches trainers in processes of their own, and lets them take turns on the same cores."""

import contextlib
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Generator, Iterable, Mapping
from pathlib import Path
from typing import Any

from benchmarks.record import ROOT

# The same for all. Without these, page faults cost any of them up to a quarter of a step.
ENVIRONMENT = {
  "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0"
  ":glibc.malloc.trim_threshold=68719476736:glibc.malloc.arena_max=1",
  "HF_HUB_DISABLE_TELEMETRY": "1",
  "JAX_PLATFORMS": "cpu",
}
PEERS = ("trl", "tunix")

Report = dict[str, Any]


def steps(
  script: str, workload: Mapping[str, Any], folder: Path, root: Path = ROOT
) -> Generator[Report]:
  """Launches `step_SCRIPT.py`, and takes one step for each report that is asked for.

  Args:
    script: a peer's name, or one of ours, such as "ours". A peer runs in .venv/peers.
    workload: the JSON that the script reads.
    folder: the trainer's own. Its compilation cache is there, so only a relaunch finds it filled.
    root: the source tree to run in.
  """
  python = ROOT / f".venv/peers/{script}/bin/python" if script in PEERS else sys.executable
  shutil.rmtree(folder / "run", ignore_errors=True)
  folder.mkdir(exist_ok=True)
  (folder / "workload.json").write_text(json.dumps(workload))
  command = [
    python,
    "-m",
    f"benchmarks.speed.step_{script}",
    folder / "workload.json",
    folder / "run",
  ]
  env = os.environ | ENVIRONMENT | {"JAX_COMPILATION_CACHE_DIR": str(folder / "compiled")}
  if script == "loop":  # It must tune the allocator by itself.
    del env["GLIBC_TUNABLES"]
  launched, pipe = time.time(), subprocess.PIPE
  with subprocess.Popen(
    list(map(str, command)), stdin=pipe, stdout=pipe, text=True, cwd=root, env=env
  ) as process:
    assert process.stdin and process.stdout
    for number, line in enumerate(process.stdout):
      report = json.loads(line)
      print(folder.name, report, file=sys.stderr, flush=True)
      if "failed" in report:
        # A peer that runs out of memory or of time has no figure, and the others go on.
        if script in PEERS and any(x in report["failed"].lower() for x in ("memory", "stopped")):
          yield from itertools.repeat(report)
        break
      if number:  # The first report only says that loading is over.
        yield report | {"since_launch": report["at"] - launched}
      print(file=process.stdin, flush=True)
  raise RuntimeError(f"{folder.name} ended with status {process.returncode}.")


def take_turns(trainers: Mapping[str, Generator[Report]], rounds: int) -> dict[str, list[Report]]:
  """Returns each trainer's reports: of a first step, which compiles, and of `rounds` timed ones."""
  reports: dict[str, list[Report]] = {who: [] for who in trainers}
  with contextlib.ExitStack() as running:
    for trainer in trainers.values():
      running.callback(trainer.close)
    for _round in range(1 + rounds):
      for who, trainer in trainers.items():
        reports[who].append(next(trainer))
  return reports


def figures_of(reports: list[Report]) -> Report:
  """Returns one trainer's figures, from its first step and its timed ones."""
  if "failed" in reports[-1]:
    return reports[-1]
  first, *timed = reports
  names = sorted(set().union(*timed) - {"at", "since_launch", "version", "peak_gib"})
  return {
    "version": first["version"],
    "launch_to_first_step_seconds": round(first["since_launch"], 1),
    "programs_in_first_step": first.get("programs"),
    "peak_gib": round(timed[-1]["peak_gib"], 2),
    **{name: [float(f"{report.get(name, 0):.4g}") for report in timed] for name in names},
  }


def speedup(ours: list[Report], others: Iterable[list[Report]], name: str = "seconds") -> Report:
  """Returns how many times as fast `ours` was as the fastest of the others, round by round."""
  finished = [reports for reports in others if "failed" not in reports[-1]]
  ratios = [min(x[n][name] for x in finished) / ours[n][name] for n in range(1, len(ours))]
  return {"median": round(statistics.median(ratios), 2), "rounds": [round(x, 2) for x in ratios]}


def earlier_tree(commit: str, folder: Path) -> Path:
  """Checks a commit out into `folder`, with today's step scripts so that both are timed alike."""
  subprocess.run(["git", "clone", "--quiet", ROOT, folder], check=True)
  subprocess.run(["git", "checkout", "--quiet", commit], cwd=folder, check=True)
  (scripts := folder / "benchmarks/speed").mkdir(exist_ok=True)
  for script in ("step_ours.py", "turns.py"):
    shutil.copy(Path(__file__).with_name(script), scripts)
  return folder
