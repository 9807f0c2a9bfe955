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
# A virtual machine gives processors of very different speeds the same name.
_UNITS = {"amx_bf16": "AMX", "avx512_bf16": "AVX-512 BF16", "avx512f": "AVX-512", "avx2": "AVX2"}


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
  """Returns the number and the name of this machine's cores, with their widest instructions."""
  info = Path("/proc/cpuinfo")
  text = info.read_text() if info.exists() else ""
  name = next(iter(re.findall(r"model name\s*: (.+)", text)), platform.machine())
  units = next((f" with {x}" for flag, x in _UNITS.items() if flag in text), "")
  return f"{os.cpu_count()} cores of {name}{units}"
