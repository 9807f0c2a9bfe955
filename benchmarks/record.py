"""Writes a benchmark's figures together with what produced them."""

import json
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results"


def record(name: str, command: str, figures: dict[str, Any], *, show: bool = True) -> None:
  """Writes results/`name`.json, and with `show` prints it."""
  changed = _git("status", "--porcelain", "rl4reason", "configs")
  commit = _git("describe", "--always") + ("-dirty" if changed else "")
  text = json.dumps(
    {"command": command, "commit": commit, "hardware": hardware(), **figures}, indent=2
  )
  RESULTS.mkdir(exist_ok=True)
  (RESULTS / f"{name}.json").write_text(text + "\n")
  if show:
    print(text)


def _git(*args: str) -> str:
  if not shutil.which("git"):
    return ""
  return subprocess.run(["git", *args], cwd=ROOT, capture_output=True, text=True).stdout.strip()


def hardware() -> str:
  """Returns the number and the name of this machine's cores."""
  info = Path("/proc/cpuinfo")
  names = re.findall(r"model name\s*: (.+)", info.read_text()) if info.exists() else []
  return f"{os.cpu_count()} cores of {names[0] if names else platform.machine()}"
